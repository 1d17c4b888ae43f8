"""`tiletune kernels`"""

from tiletune.autotune.cli.options import AsJson, Database
from tiletune.autotune.cli.output import print_json, print_table
from tiletune.autotune.exchange.browsing import stored_schemas
from tiletune.autotune.values.catalog import builtin_schemas, installed_targets
from tiletune.autotune.values.fields import Field
from tiletune.autotune.values.mappings import spell


def command(db: Database = None, as_json: AsJson = False) -> None:
    """List the kernels that are built in, installed, or known to the database."""
    schemas = stored_schemas(db) | builtin_schemas()
    unread = {name: target for name, target in installed_targets().items() if name not in schemas}
    if as_json:
        items = [schemas[name].to_json() for name in sorted(schemas)]
        print_json({"items": items + [{"name": name, "target": target} for name, target in unread.items()]})
        return
    rows = [[name, " ".join(map(_usage, s.fields)), " ".join(s.space)] for name, s in sorted(schemas.items())]
    print_table(
        ["kernel", "fields", "knobs"], rows + [[name, f"see {home}", None] for name, home in unread.items()]
    )


def _usage(field: Field) -> str:
    if field.default is not None:
        return f"{field.name}={spell(field.default)}"
    return field.name if field.required else f"[{field.name}]"
