from support.databases import database_url, postgres_url, store  # noqa: F401
