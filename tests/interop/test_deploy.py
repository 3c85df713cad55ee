"""The image, built and run with buildah, and the files under deploy/."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import yaml

from tests.gateway.upstreams import RecordingUpstream
from tests.support import (
    ROOT,
    URL,
    RawClient,
    await_with_timeout,
    create_http_client,
    find_free_port,
    get_text,
    read_line_containing,
    run_command,
    serve_app,
    start_process,
)

BUILDAH_ENV = {"STORAGE_DRIVER": "vfs", "BUILDAH_ISOLATION": "chroot"}
DEPLOY_DIRECTORY = ROOT / "deploy"


def get_command_output(*command, **env):
    completed = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | BUILDAH_ENV | env
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    return completed.stdout.strip()


@pytest.fixture(scope="module")
def image():
    get_command_output(ROOT / "scripts" / "build-image")
    return "localhost/gatepost"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("server_source", ["mounted config", "derived image"])
async def test_image_serves_authenticated_call_as_non_root_and_exits_cleanly(image, server_source, issuer, tmp_path):
    async with serve_app(RecordingUpstream(), lifespan="off") as upstream, create_http_client() as http:
        (tmp_path / "gateway.toml").write_text(f'[upstreams.up]\nurl = "{upstream}"\n')
        options = ["--volume", f"{tmp_path / 'gateway.toml'}:/app/gateway.toml:ro"]
        if server_source == "derived image":
            server_code = (
                "from gatepost import Server, tool\nserver = Server('s', tools=[tool(lambda: 'echo', name='up_echo')])"
            )
            (tmp_path / "notes.py").write_text(server_code)
            (tmp_path / "Dockerfile").write_text(f'FROM {image}\nCOPY notes.py .\nCMD ["serve", "notes:server"]\n')
            get_command_output("buildah", "build", "--format", "docker", "--pull-never", "--tag", "notes", tmp_path)
            image, options = "localhost/notes", []
        config = json.loads(get_command_output("buildah", "inspect", "--type", "image", image))["Docker"]["config"]
        container, port = get_command_output("buildah", "from", "--pull-never", image), find_free_port()
        settings = {"GATEPOST_HOST": "127.0.0.1", "PORT": port, "GATEPOST_URL": URL, "GATEPOST_ISSUER": issuer.url}
        run_in_container = [
            "buildah",
            "run",
            *options,
            *(f"--env={name}={value}" for name, value in settings.items()),
            container,
        ]
        try:
            async with start_process(
                *run_in_container, *config["Entrypoint"], *config["Cmd"], env=BUILDAH_ENV
            ) as child:
                await read_line_containing(child.stdout, "listening on")
                client = RawClient(http, f"http://127.0.0.1:{port}/mcp")
                assert (await client.post()).status_code == 401
                client.token = issuer.mint("ada", audience=URL)
                assert "echo" in get_text(await client.call("up_echo"))
                health_check = config["Healthcheck"]["Test"][1:]
                assert await run_command(*run_in_container, *health_check, env=BUILDAH_ENV) == (0, "")
                [server] = [
                    process for process in psutil.Process(child.pid).children(True) if process.name() == "gatepost"
                ]
                assert server.uids().real == 10001
                server.terminate()
                assert await await_with_timeout(child.wait(), 20) == 0
            # The process created no file, so it can run on a read-only filesystem.
            assert get_command_output("find", get_command_output("buildah", "mount", container), "-user", 10001) == ""
        finally:
            get_command_output("buildah", "rm", container)


def test_compose_file_is_valid():
    settings = {"GATEPOST_URL": URL, "GATEPOST_ISSUER": "https://login.example.com", "GATEPOST_SECRET_KEY": "k" * 32}
    services = yaml.safe_load(
        get_command_output("docker-compose", "--file", DEPLOY_DIRECTORY / "compose.yaml", "config", **settings)
    )["services"]
    assert services.keys() == {"gatepost", "redis", "proxy"} and services["gatepost"]["deploy"]["replicas"] == 2


def test_nginx_configuration_is_valid(tmp_path):
    (tmp_path / "nginx.conf").write_text(f"pid {tmp_path}/pid; events {{}} http {{ include {tmp_path}/site.conf; }}")
    site = (DEPLOY_DIRECTORY / "nginx.conf").read_text()
    (tmp_path / "site.conf").write_text(site.replace("listen 8080", f"listen 127.0.0.1:{find_free_port()}"))
    assert get_command_output("nginx", "-t", "-q", "-e", tmp_path / "log", "-c", tmp_path / "nginx.conf") == ""


def test_kustomization_is_valid_and_grace_period_covers_drain(tmp_path):
    (manifest_path := tmp_path / "all.yaml").write_text(
        get_command_output("kubectl", "kustomize", DEPLOY_DIRECTORY / "kubernetes")
    )
    report = get_command_output(
        os.path.join(os.path.dirname(sys.executable), "kubernetes-validate"), "--strict", manifest_path
    )
    objects = {
        (manifest["kind"], manifest["metadata"]["name"]): manifest
        for manifest in yaml.safe_load_all(manifest_path.read_text())
    }
    assert report.count("INFO") == len(objects), report
    assert objects["Deployment", "gatepost"]["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] > 5 + 25 + 10
