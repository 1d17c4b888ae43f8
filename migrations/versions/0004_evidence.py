"""Evidence belongs to one kernel version, and the views serve by the same rules as a call.

Readers can tell a replaced database from one that has moved on, and read one kernel on one device.
The store derives winners and withdrawals again after this.
"""

import json

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

# Any other kernel's stored `nearest` may have been guessed, and is nobody's word.
BUILT_IN = (
    "fast_divmod",
    "fill_random",
    "gemm",
    "grouped_gemm",
    "grouped_gemm_list",
    "linear_combination",
    "rope",
)

# The finalists of a round now share one time. Those checked after their winner take its time.
ROUNDS = """
    UPDATE trials SET measured_at = (SELECT w.measured_at FROM winners w WHERE w.study_id = trials.study_id)
    WHERE id IN (
        SELECT t.id FROM winners w JOIN trials t ON t.study_id = w.study_id
        WHERE t.status || '' = 'ok' AND t.phase <> 'screen' AND t.measured_at > w.measured_at
    )
"""

PRESENT = """
    JOIN environments seen ON seen.id = d.environment_id
    LEFT JOIN kernels k ON k.name = sh.kernel
"""
IDENTITY = "sh.key AS shape_key, sh.kernel, d.name AS device, d.name = 'interpreter' AS simulated, sh.shape"
CONDITIONS = "st.version AS kernel_version, e.triton, e.torch, e.driver"
FIGURES = """
    st.name, st.flops, st.bytes, w.config, w.latency_us, w.measured_at,
    w.default_us, w.torch_name, w.torch_us,
    w.default_us / NULLIF(w.latency_us, 0) AS gain_over_default,
    w.torch_us / NULLIF(w.latency_us, 0) AS gain_over_torch
"""
VERSION = "COALESCE(k.version, st.version)"
STALE = f"""(
    st.version <> {VERSION} OR e.triton <> seen.triton OR e.torch <> seen.torch OR e.driver <> seen.driver
)"""
FAILURES = "withdrawals x JOIN trials xt ON xt.id = x.trial_id JOIN studies xs ON xs.id = xt.study_id"

SERVABLE = f"""CASE
    WHEN NOT {STALE} THEN TRUE
    WHEN st.version <> {VERSION} AND k.nearest_space IS NULL THEN FALSE
    WHEN EXISTS (
        SELECT 1 FROM {FAILURES}
        WHERE x.shape_id = sh.id AND xs.version IN (st.version, {VERSION}) AND {{may_be_same}}
    ) THEN FALSE
    WHEN st.version = {VERSION} THEN TRUE
    ELSE {{in_space}} AND NOT EXISTS (
        SELECT 1 FROM {FAILURES} JOIN shapes xsh ON xsh.id = x.shape_id
        WHERE xt.kernel = sh.kernel AND xt.status IN ('wrong', 'crashed') AND xs.version = k.version
            AND xsh.device_id = d.id AND {{may_be_same}}
    )
END"""

WINNERS = f"""
    SELECT {IDENTITY}, st.id AS study_id, {CONDITIONS}, {FIGURES}, {STALE} AS stale,
        {VERSION} AS present_kernel_version, {SERVABLE} AS servable
    FROM studies st
    JOIN shapes sh ON sh.id = st.shape_id
    JOIN devices d ON d.id = sh.device_id
    JOIN environments e ON e.id = st.environment_id
    JOIN winners w ON w.study_id = st.id {PRESENT}
"""

# A shape is stale too where its winners may not be served, until a validation has checked them.
OUTDATED = f"""CASE WHEN w.study_id IS NOT NULL THEN {STALE} ELSE
    EXISTS (SELECT 1 FROM studies own JOIN winners won ON won.study_id = own.id WHERE own.shape_id = sh.id)
    AND NOT EXISTS (SELECT 1 FROM {FAILURES} WHERE x.shape_id = sh.id AND xs.version = {VERSION})
END"""

# It joins tables, not `v_winners`: SQLite would compute the whole of a view on the right of a LEFT JOIN.
SHAPES = f"""
    SELECT {IDENTITY}, st.id AS study_id, {CONDITIONS}, {FIGURES}, {OUTDATED} AS stale,
        v.verdict, v.created_at AS validated_at,
        CASE
            WHEN (v.verdict = 'broken' OR v.verdict = 'slower' AND v.replacement IS NULL)
                AND v.created_at >= COALESCE(w.measured_at, v.created_at) THEN v.verdict
            WHEN latest.unchecked_version = {VERSION}
                AND latest.created_at >= COALESCE(w.measured_at, latest.created_at) THEN 'unchecked'
            WHEN {OUTDATED} THEN 'stale'
            WHEN w.study_id IS NULL THEN 'untuned'
            ELSE 'current'
        END AS state,
        sh.revision
    FROM shapes sh
    JOIN devices d ON d.id = sh.device_id
    {PRESENT}
    LEFT JOIN winners w ON w.study_id = (
        SELECT served.study_id FROM v_winners served WHERE served.shape_key = sh.key AND served.servable
        ORDER BY served.stale, served.kernel_version <> served.present_kernel_version,
            served.measured_at DESC, served.study_id DESC
        LIMIT 1
    )
    JOIN studies st ON st.id = COALESCE(
        w.study_id,
        (SELECT MAX(id) FROM studies WHERE shape_id = sh.id AND version = k.version),
        (SELECT MAX(id) FROM studies WHERE shape_id = sh.id)
    )
    JOIN environments e ON e.id = st.environment_id
    LEFT JOIN validations v ON v.id = (
        SELECT MAX(judged.id) FROM studies own JOIN validations judged ON judged.study_id = own.id
        JOIN studies checked ON checked.id = judged.checked_study_id
        WHERE own.shape_id = sh.id AND checked.version = {VERSION}
    )
    LEFT JOIN validations latest ON latest.id = (
        SELECT MAX(judged.id) FROM studies own JOIN validations judged ON judged.study_id = own.id
        WHERE own.shape_id = sh.id AND (judged.verdict <> 'skipped' OR judged.unchecked_version IS NOT NULL)
    )
"""

STALE_SHAPES = f"""
    SELECT s.shape_key, s.kernel, s.device, s.simulated, s.shape, s.name, s.config, s.latency_us,
        s.measured_at, s.kernel_version, s.triton, s.torch, s.driver, k.version AS present_kernel_version,
        seen.triton AS present_triton, seen.torch AS present_torch, seen.driver AS present_driver
    FROM v_shapes s JOIN shapes sh ON sh.key = s.shape_key JOIN devices d ON d.id = sh.device_id {PRESENT}
    WHERE s.stale
"""

# Only screenings are timed alike, and what has failed since is no rival.
KNOB_EFFECTS = f"""
    SELECT kernel, device, simulated, shape_key, study_id, knob, value, trials, failures, best_us,
        best_us / NULLIF(MIN(best_us) OVER (PARTITION BY kernel, device, shape_key, study_id), 0) AS slowdown
    FROM (
        SELECT sh.kernel, d.name AS device, d.name = 'interpreter' AS simulated, sh.key AS shape_key,
            st.id AS study_id, knob.key AS knob, {{value}} AS value, COUNT(*) AS trials,
            COUNT(CASE WHEN t.status <> 'ok' THEN 1 END) AS failures,
            MIN(CASE WHEN t.status = 'ok' AND t.phase = 'screen' AND NOT EXISTS (
                SELECT 1 FROM {FAILURES}
                WHERE x.shape_id = sh.id AND x.config = t.config AND xs.version = st.version
            ) THEN t.latency_us END) AS best_us
        FROM studies st
        JOIN shapes sh ON sh.id = st.shape_id
        JOIN devices d ON d.id = sh.device_id
        JOIN trials t ON t.study_id = st.id CROSS JOIN {{knobs}} knob
        GROUP BY 1, 2, 3, 4, 5, 6, 7
    ) by_value
"""

DIALECTS = {
    "sqlite": {
        "knobs": "json_each(t.config)",
        # SQLite reads JSON's true as 1.
        "value": "CASE WHEN knob.type IN ('true', 'false', 'null') THEN knob.type ELSE knob.value || '' END",
        "may_be_same": """NOT EXISTS (
            SELECT 1 FROM json_each(w.config) ours JOIN json_each(x.config) theirs ON ours.key = theirs.key
            WHERE ours.value IS NOT theirs.value
        )""",
        "in_space": """NOT EXISTS (
            SELECT 1 FROM json_each(w.config) knob WHERE NOT EXISTS (
                SELECT 1 FROM json_each(k.nearest_space) listed, json_each(listed.value) choice
                WHERE listed.key = knob.key AND choice.value IS knob.value
            )
        )""",
    },
    "postgresql": {
        "knobs": "json_each_text(CAST(t.config AS json))",
        "value": "COALESCE(knob.value, 'null')",
        "may_be_same": """NOT EXISTS (
            SELECT 1 FROM jsonb_each(CAST(w.config AS jsonb)) ours
            WHERE ours.value <> CAST(x.config AS jsonb) -> ours.key
        )""",
        "in_space": """NOT EXISTS (
            SELECT 1 FROM jsonb_each(CAST(w.config AS jsonb)) knob WHERE NOT EXISTS (
                SELECT 1 FROM jsonb_array_elements(CAST(k.nearest_space AS jsonb) -> knob.key) choice
                WHERE choice.value = knob.value
            )
        )""",
    },
}


def upgrade() -> None:
    connection = op.get_bind()
    for view in ("v_knob_effects", "v_stale", "v_shapes", "v_winners"):
        op.execute(f"DROP VIEW {view}")
    op.add_column("kernels", sa.Column("nearest_space", sa.Text))
    op.add_column("validations", sa.Column("unchecked_version", sa.Text))
    for name, schema in connection.execute(sa.text("SELECT name, schema FROM kernels")).all():
        if name in BUILT_IN:
            change = sa.text("UPDATE kernels SET nearest_space = :space WHERE name = :name")
            connection.execute(change, {"space": json.dumps(json.loads(schema)["space"]), "name": name})
    op.execute(ROUNDS)
    op.create_table(
        "marks",
        sa.Column("slot", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("mark", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
    )
    op.drop_index("ix_shapes_kernel")
    op.create_index("ix_shapes_kernel", "shapes", ["kernel", "device_id", "revision"])
    for table in ("winners", "run_winners"):
        op.create_index(f"ix_{table}_trial", table, ["trial_id"])
    views = {
        "v_winners": WINNERS,
        "v_shapes": SHAPES,
        "v_stale": STALE_SHAPES,
        "v_knob_effects": KNOB_EFFECTS,
    }
    for view, query in views.items():
        op.execute(f"CREATE VIEW {view} AS {query.format(**DIALECTS[connection.dialect.name])}")
