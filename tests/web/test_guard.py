"""Who may talk to the page's server, and what it stores and hands out."""

import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from support.web.site import UPLOAD_LIMIT, until


@pytest.mark.parametrize("path", ["/", "/js/main.js", "/api/runs", "/api/runs?token=wrong", "/api/runs?token=é"])
def test_a_request_needs_the_token(site, path):
    with site.stranger() as stranger:
        assert stranger.get(path).status_code == 401
        assert not stranger.cookies
    assert site.client.get(path).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.com"},
        {"Host": "127.0.0.1.example.com"},
        {"Origin": "http://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_another_site_is_refused_even_with_the_token(site, headers):
    response = site.client.get(site.address.replace("/?", "/api/runs?"), headers=headers)
    assert response.status_code == 403 and "set-cookie" not in response.headers


def test_the_token_becomes_a_cookie_that_no_script_or_other_site_gets(site):
    headers = site.client.get(site.address, headers={"Sec-Fetch-Site": "cross-site"}).raise_for_status().headers
    assert headers["set-cookie"].endswith("HttpOnly; SameSite=Strict")
    assert headers["content-security-policy"].startswith("default-src 'none'")
    assert "unsafe" not in headers["content-security-policy"]
    report = site.client.get("/report", params={"run": "runs/terminal"})
    assert report.headers["content-security-policy"].startswith("sandbox;") and "<svg" in report.text


def test_it_listens_on_the_loopback_address_only(site):
    listening = [each.laddr for each in psutil.Process(site.pid).net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", site.port)]


def test_an_upload_stays_in_its_folder_and_replaces_nothing(site):
    def stored(name, content=b"a,b\n"):
        return site.client.put("/api/uploads", params={"name": name}, content=content).json()["path"]

    assert stored("../../up.csv") == stored("C:\\up.csv") == stored(".up.csv") == "uploads/up.csv"
    assert stored("up.csv", b"c,d\n") == "uploads/up-2.csv"
    assert stored("a\x00\x1b<b>.CSV.gz") == "uploads/a___b_.CSV.gz"
    (site.folder / "uploads/link.csv").symlink_to(site.folder.parent / "elsewhere.csv")
    assert stored("link.csv") == "uploads/link-2.csv"
    assert (site.folder / "uploads/up.csv").read_bytes() == b"a,b\n"


def test_an_upload_without_a_length_is_counted_and_leaves_nothing(site):
    chunks = (bytes(UPLOAD_LIMIT // 2) for _ in range(3))
    assert site.client.put("/api/uploads", params={"name": "endless.csv"}, content=chunks).status_code == 413
    assert not [path for path in (site.folder / "uploads").iterdir() if path.name.startswith((".", "endless"))]
    assert site.client.post("/api/describe", content=iter([b"{}"])).status_code == 413


def test_no_route_reads_outside_the_working_folder(site):
    (outside := site.folder.parent / "outside").mkdir()
    for name in ("run.yaml", "report.html", "secret.csv"):
        (outside / name).write_text("model: secret")
    (site.folder / "linked").symlink_to(outside)
    (site.folder / "secret.csv").symlink_to(outside / "secret.csv")
    for name in ("../outside", str(outside), "linked"):
        for route, key in (("/api/run", "run"), ("/report", "run"), ("/api/job", "job")):
            assert "outside the working folder" in site.client.get(route, params={key: name}).text
        assert "outside the working folder" in site.post("table", {"data": [f"{name}/secret.csv"]}).text
    assert site.client.get("/%2e%2e/app.py").status_code == 404
    assert not [name for name in site.get("files")["files"] if "secret" in name]


def test_names_and_records_that_are_not_valid_text_break_no_listing(site):
    (folder := site.folder / "odd").mkdir()
    (folder / os.fsdecode("工单.csv".encode("gbk"))).write_text("a,b\n1,2\n")
    (folder / "half.jsonl").write_text('{"\\ud800": "\\udc00", "n": NaN}\n')
    (folder / "run").mkdir()
    (folder / "run/run.yaml").write_text("format_version: 1\ntotal_steps: .nan\nmodel: [2020-01-01]\n")
    (folder / "run/metrics.jsonl").write_bytes(b'[]\n\xff\n{"step": 1, "loss": Infinity}')
    assert (
        until(lambda: [name for name in site.get("files")["files"] if name.startswith("odd/")])[0] == "odd/half.jsonl"
    )
    assert site.post("table", {"data": ["odd/half.jsonl"]}).json()["columns"] == ["\ud800", "n"]
    assert [run["step"] for run in site.get("runs") if run["name"] == "odd/run"] == [1]
    shutil.rmtree(folder)


def test_a_run_is_not_started_over_another_and_no_server_is_started_by_hand(site):
    job = {"model": "model", "data": ["tickets.csv"], "output": "runs/terminal"}
    [refusal] = site.post("jobs", {"command": "train", "options": job}).json()["refusals"]
    assert refusal["option"] == "output" and "holds a run already" in refusal["message"]
    assert site.post("jobs", {"command": "serve", "run": "runs/terminal"}).status_code == 400
    assert site.post("run/discard", run="runs/terminal").status_code == 400


def test_a_second_server_and_a_port_in_use_are_refused(site, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(site.folder)
    second = cli("ui", "--no-browser", "--port", 0)
    assert second.status == 2 and "Another glmtune ui" in second.err
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is in use" in cli("ui", "--no-browser", "--port", taken.getsockname()[1], "--json").json["error"]


def test_the_server_does_not_import_torch():
    script = "import sys, glmtune.cli.main, glmtune.web.server, glmtune.web.app; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
