"""The views that docs/database.md describes. Grafana panels and notebooks rely on their columns."""

from alembic import op

revision = "0003"
down_revision = "0002"

STUDIES = """
    studies st
    JOIN shapes sh ON sh.id = st.shape_id
    JOIN devices d ON d.id = sh.device_id
    JOIN environments e ON e.id = st.environment_id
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
STALE = """(
    st.version <> COALESCE(k.version, st.version)
    OR e.triton <> seen.triton OR e.torch <> seen.torch OR e.driver <> seen.driver
)"""

WINNERS = f"""
    SELECT {IDENTITY}, st.id AS study_id, {CONDITIONS}, {FIGURES}, {STALE} AS stale
    FROM {STUDIES} JOIN winners w ON w.study_id = st.id {PRESENT}
"""

# It joins tables, not `v_winners`: SQLite would compute the whole of a view on the right of a LEFT JOIN.
SHAPES = f"""
    SELECT {IDENTITY}, st.id AS study_id, {CONDITIONS}, {FIGURES},
        w.study_id IS NOT NULL AND {STALE} AS stale,
        v.verdict, v.created_at AS validated_at,
        CASE
            WHEN (v.verdict = 'broken' OR v.verdict = 'slower' AND v.replacement IS NULL)
                AND v.created_at >= COALESCE(w.measured_at, v.created_at) THEN v.verdict
            WHEN w.study_id IS NULL THEN 'untuned'
            WHEN {STALE} THEN 'stale'
            ELSE 'current'
        END AS state,
        sh.revision
    FROM shapes sh
    JOIN devices d ON d.id = sh.device_id
    JOIN studies st ON st.id = COALESCE(
        (
            SELECT served.study_id FROM v_winners served WHERE served.shape_key = sh.key
            ORDER BY served.stale, served.measured_at DESC, served.study_id DESC LIMIT 1
        ),
        (SELECT MAX(id) FROM studies WHERE shape_id = sh.id)
    )
    JOIN environments e ON e.id = st.environment_id
    {PRESENT}
    LEFT JOIN winners w ON w.study_id = st.id
    LEFT JOIN validations v ON v.id = (
        SELECT MAX(judged.id) FROM studies own JOIN validations judged ON judged.study_id = own.id
        WHERE own.shape_id = sh.id AND judged.verdict <> 'skipped'
    )
"""

STALE_SHAPES = f"""
    SELECT s.shape_key, s.kernel, s.device, s.simulated, s.shape, s.name, s.config, s.latency_us,
        s.measured_at, s.kernel_version, s.triton, s.torch, s.driver, k.version AS present_kernel_version,
        seen.triton AS present_triton, seen.torch AS present_torch, seen.driver AS present_driver
    FROM v_shapes s JOIN shapes sh ON sh.key = s.shape_key JOIN devices d ON d.id = sh.device_id {PRESENT}
    WHERE s.stale
"""

HISTORY = f"""
    SELECT {IDENTITY}, st.id AS study_id, {CONDITIONS}, t.id AS trial_id, t.run_id, t.phase, t.config,
        t.status, t.latency_us, t.spread, t.yardstick_us, t.measured_at
    FROM {STUDIES} JOIN trials t ON t.study_id = st.id
    WHERE t.phase <> 'screen'
"""

FAILURES = """
    SELECT sh.kernel, d.name AS device, t.status, {first_line} AS cause,
        COUNT(*) AS trials, COUNT(DISTINCT sh.id) AS shapes, MAX(t.measured_at) AS last_seen_at
    FROM {studies} JOIN trials t ON t.study_id = st.id
    WHERE t.status <> 'ok'
    GROUP BY 1, 2, 3, 4
"""

KNOB_EFFECTS = """
    SELECT kernel, device, simulated, shape_key, study_id, knob, value, trials, failures, best_us,
        best_us / NULLIF(MIN(best_us) OVER (PARTITION BY kernel, device, shape_key, study_id), 0) AS slowdown
    FROM (
        SELECT sh.kernel, d.name AS device, d.name = 'interpreter' AS simulated, sh.key AS shape_key,
            st.id AS study_id, knob.key AS knob, {value} AS value, COUNT(*) AS trials,
            COUNT(CASE WHEN t.status <> 'ok' THEN 1 END) AS failures,
            MIN(CASE WHEN t.status = 'ok' THEN t.latency_us END) AS best_us
        FROM {studies} JOIN trials t ON t.study_id = st.id CROSS JOIN {knobs} knob
        GROUP BY 1, 2, 3, 4, 5, 6, 7
    ) by_value
"""

DIALECTS = {
    "sqlite": {
        "first_line": "substr(t.detail, 1, instr(t.detail || char(10), char(10)) - 1)",
        "knobs": "json_each(t.config)",
        # SQLite reads JSON's true as 1.
        "value": "CASE WHEN knob.type IN ('true', 'false', 'null') THEN knob.type ELSE knob.value || '' END",
    },
    "postgresql": {
        "first_line": "split_part(t.detail, chr(10), 1)",
        "knobs": "json_each_text(CAST(t.config AS json))",
        "value": "COALESCE(knob.value, 'null')",
    },
}


def upgrade() -> None:
    parts = {"studies": STUDIES, **DIALECTS[op.get_bind().dialect.name]}
    views = {
        "v_winners": WINNERS,
        "v_shapes": SHAPES,
        "v_stale": STALE_SHAPES,
        "v_history": HISTORY,
        "v_failures": FAILURES.format(**parts),
        "v_knob_effects": KNOB_EFFECTS.format(**parts),
    }
    for name, query in views.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
