from support.databases import database_url, store  # noqa: F401
