"""One node of a Ray cluster on 127.0.0.1, or our command as a driver of it.

python -m tests.host.ray_node node FOLDER GPUS [HEAD_ADDRESS]
python -m tests.host.ray_node warm ARGUMENTS...
"""

import os
import signal
import sys
from pathlib import Path

import pytest

from cutlass_templates.warm import remote

#: With these, Ray uses the loopback address for everything, and reports to nobody.
PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
}


class StandInTuner(remote.RowTuner):
    def __init__(self):
        from tests.host.stand_in import StandIn

        StandIn(pytest.MonkeyPatch(), real_stores=True)
        super().__init__()

    def tune(self, *args):
        folder = Path(os.environ["NODE_FOLDER"])
        (folder / "tuning").touch()
        if (folder / "doomed").exists():
            signal.pause()
        return super().tune(*args)


def run_node(folder, gpus, head=None):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    # Even with the dashboard and the statistics off, that server asks clouds' metadata addresses.
    Node.start_api_server = lambda *_, **__: None
    place = {"gcs_address": head} if head else {"temp_dir": folder, "no_monitor": True}
    quick = {"health_check_period_ms": 300, "health_check_failure_threshold": 10}
    params = RayParams(
        node_ip_address="127.0.0.1",
        node_name=Path(os.environ["NODE_FOLDER"]).name,
        num_cpus=1,
        num_gpus=int(gpus),
        object_store_memory=100 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        _system_config=None if head else quick,
        **place,
    )
    print(Node(params, head=not head).gcs_address, flush=True)
    signal.pause()


if __name__ == "__main__":
    if sys.argv[1] == "node":
        run_node(*sys.argv[2:])
    else:
        from cutlass_templates.cli.main import main
        from tests.host import ray_node

        remote.RowTuner = ray_node.StandInTuner
        main()
