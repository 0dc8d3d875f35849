"""How the gateway holds its sessions, with the gateway's event loop in this process."""

import asyncio
from pathlib import Path

from inferd.sdk import Client, Service
from inferd.tools.gateway import engines
from tests.support import inferd

PLUGINS = Path(__file__).parent / "plugins"


def test_workers_that_a_reload_adds_get_sessions_under_traffic(tmp_path, monkeypatch):
    def configure(workers):
        engine = f'engines.puppet = {{ plugin = "puppet", workers = {workers} }}'
        (tmp_path / "inferd.toml").write_text(f'plugin_path = ["{PLUGINS}"]\n{engine}')

    async def overlapping_requests(held):
        async with held.session("puppet") as first:
            configure(2)
            assert inferd("reload", f"--dir={service.dir}").returncode == 0
            monkeypatch.setattr(engines, "IDLE_TIME", 0)
            async with held.session("puppet") as second:
                assert second is not first

    configure(1)
    with Service(config=tmp_path / "inferd.toml") as service, Client(service.dir) as client:
        asyncio.run(overlapping_requests(engines.Engines(client, 0)))
