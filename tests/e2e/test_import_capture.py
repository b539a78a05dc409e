"""`mplan import` on the flags and variables of DMI, which become the capture."""

import json
import re

import pytest

from support.importing import LAUNCH, MOE, assert_holds, config_of, import_text, imported
from support.product import run


def test_dmis_flags_and_variables_become_the_capture(tmp_path):
    script = f"""export DMI_ENABLE=1 DMI_DB_HOST=variable DMI_DB_PORT=9000 DMI_DB_PASSWORD=secret
{LAUNCH} --dmi-hook-selection hidden-states,loss-summary --dmi-db-host flag --dmi-db-database "'lab'" \\
  --dmi-clickhouse-table t --dmi-layer-indices 0 3 --dmi-model-id "run-$(date +%s)"
"""
    report, messages = imported(tmp_path, script)
    expected = {
        "enabled": True,
        "hooks": ["hidden-states", "loss-summary"],
        "layers": [0, 3],
        "db_host": "flag",
    }
    expected |= {"db_port": 9000, "db_database": "'lab'", "db_table": "t", "model_id": None}
    assert_holds(report["config"]["capture"], expected)
    assert "`--dmi-model-id` is left out" in messages
    assert "secret" not in messages + (tmp_path / "run.toml").read_text()
    assert not config_of(tmp_path, f"DMI_ENABLE=0 {LAUNCH} {MOE} --dmi-db-host flag")["capture"]["enabled"]


CAPTURE_SETTINGS = {
    "--dmi-enable": ("enabled", True),
    "--capture-dir": ("dir", "rows"),
    "--dmi-hook-selection": ("hooks", ["grad-norm"]),
    "--dmi-model-id": ("model_id", "run"),
    "--dmi-db-host": ("db_host", "db"),
    "--dmi-db-port": ("db_port", 1234),
    "--dmi-db-database": ("db_database", "lab"),
    "--dmi-clickhouse-table": ("db_table", "t"),
    "--dmi-db-user": ("db_user", "me"),
    "--dmi-db-secure": ("db_secure", True),
    "--dmi-db-ca-file": ("db_ca_file", "/ca.pem"),
    "--dmi-spool-dir": ("spool_dir", "spool"),
    "--dmi-layer-indices": ("layers", [2]),
    "--dmi-layer-stride": ("layer_stride", 2),
    "--dmi-vocab-logits-top-k": ("top_logits", 5),
}


@pytest.mark.parametrize("way", ["flags", "export", "env"])
@pytest.mark.parametrize("rival", ["--dmi-layer-indices", "--dmi-layer-stride"])
def test_every_capture_setting_of_mrun_is_imported(way, rival, tmp_path):
    usage = run("mrun", "--help").stdout
    variables = dict(re.findall(r"^\s+(--(?:dmi|capture)-[\w-]+).*?\[(DMI_\w+)\]", usage, re.M | re.S))
    assert variables.keys() == CAPTURE_SETTINGS.keys()
    given = {flag: setting for flag, setting in CAPTURE_SETTINGS.items() if flag != rival}
    values = {flag: value[0] if isinstance(value, list) else value for flag, (_, value) in given.items()}
    flags = " ".join(flag if value is True else f"{flag} {value}" for flag, value in values.items())
    settings = " ".join(f"{variables[flag]}={value}" for flag, value in values.items())
    scripts = {
        "flags": f"{LAUNCH} {flags}",
        "export": f"export {settings}\n{LAUNCH}",
        "env": f"env {settings} {LAUNCH}",
    }
    assert_holds(config_of(tmp_path, scripts[way])["capture"], dict(given.values()))


@pytest.mark.parametrize(
    ("variables", "flags", "enabled"),
    [
        ("DMI_ENABLE=yes", "", True),
        ("DMI_ENABLE=1", "--dmi-enable=false", False),
        ("DMI_CAPTURE_DIR=rows", "--dmi-db-host db", True),
        ("DMI_CAPTURE_DIR=rows DMI_ENABLE=0", "", False),
        ("DMI_ENABLE=0", "--capture-dir rows", True),
        ("", "--capture-dir rows --dmi-enable=false", False),
    ],
)
def test_capture_is_switched_as_in_mrun(variables, flags, enabled, tmp_path):
    assert config_of(tmp_path, f"{variables} {LAUNCH} {MOE} {flags}")["capture"]["enabled"] == enabled


@pytest.mark.parametrize(
    "script",
    [
        f"DMI_DB_PASSWORD=hush {LAUNCH}",
        f"env DMI_DB_PASSWORD_FILE=hush {LAUNCH}",
        f"{LAUNCH} --dmi-db-password hush",
        f"{LAUNCH} --dmi-db-host me:hush@db",
    ],
)
def test_the_user_is_told_how_to_give_the_password(script, tmp_path):
    result = import_text(tmp_path, script, status=None)
    assert "hush" not in result.stdout + result.stderr
    assert re.search("help: .*DMI_DB_PASSWORD", result.stderr)


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("--dmi-db-password hush", "--dmi-db-password ***"),
        ("--dmi-db-password=a=hush", "--dmi-db-password=***"),
        ("--dmi_db_password hush", "--dmi_db_password ***"),
        ("--DMI-DB-PASSWORD=hush", "--DMI-DB-PASSWORD=***"),
        ("'--dmi-db-password hush'", "--dmi-db-password ***"),
        ("--dmi_db_host=me:hush@db", "--dmi_db_host=me:***@db"),
        ("--dmi-db-password $WORD", "--dmi-db-password ${WORD}"),
        ("--dmi-db-host me:hu@sh@db:8123", "--dmi-db-host me:***@db:8123"),
        ("--dmi-db-host=https://me:hu:sh@db", "--dmi-db-host=https://me:***@db"),
        ("--dmi-db-host me:hu://sh@db", "--dmi-db-host me:***@db"),
        ("--dmi-db-host http://me@db:8123", "--dmi-db-host http://me@db:8123"),
        ("--save me:run@2", "--save me:run@2"),
    ],
)
def test_the_words_hold_no_password(flags, shown, tmp_path):
    words = json.loads(import_text(tmp_path, f"{LAUNCH} {flags} --seed 1", "--words").stdout)
    assert " ".join(words).endswith(f" {shown} --seed 1")


def test_each_phase_keeps_its_hooks(tmp_path):
    flags = "--dmi-hook-selection token-loss,grad-norm --dmi-train-hook-selection q-weights"
    config = config_of(tmp_path, f"{LAUNCH} {flags} --dmi-test-hook-selection hidden-states")
    expected = {"hooks": ["q-weights"], "valid_hooks": ["token-loss"], "test_hooks": ["hidden-states"]}
    assert_holds(config["capture"], expected)


def test_no_flag_of_dmi_is_refused(tmp_path):
    tuning = (
        "--dmi-ring-payload-mb 512 --dmi-ring-pinned-mb 512 --dmi-ring-task-entries 1024 "
        "--dmi-ch-parallelism 4 --dmi-no-recompute-hook router-summary"
    )
    report, messages = imported(tmp_path, f"{LAUNCH} {tuning} --dmi-db-hots db")
    assert report["config"] == config_of(tmp_path, LAUNCH)
    assert re.findall(r"warning: `(--dmi-.*?)`", messages) == ["--dmi-db-hots"]
    assert "did you mean `--dmi-db-host`?" in messages


@pytest.mark.parametrize(
    ("flags", "expected", "message"),
    [
        (
            "-1 --dmi-hook-selection hidden-states,grad-norm",
            {"enabled": True, "hooks": ["grad-norm"]},
            "no layer",
        ),
        ("-1", {"enabled": False}, "capture is off"),
        ("-1 2", {"enabled": True, "layers": [2]}, ""),
    ],
)
def test_layer_minus_one_is_no_layer(flags, expected, message, tmp_path):
    report, messages = imported(tmp_path, f"{LAUNCH} {MOE} --dmi-enable --dmi-layer-indices {flags}")
    assert_holds(report["config"]["capture"], expected)
    assert message in messages
