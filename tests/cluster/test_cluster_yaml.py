import json
import re
from importlib.resources import files

import jsonschema
import pytest
import yaml
from botocore.session import get_session
from botocore.validate import validate_parameters

from recam.cluster.placement import nodes_in_config, plan
from recam.core.options import ExecutionOptions
from tests.helpers import ROOT

CONFIG = yaml.safe_load((ROOT / "cluster.yaml").read_text())
NODE_TYPES = CONFIG["available_node_types"]


def test_it_follows_rays_schema():
    jsonschema.validate(CONFIG, json.loads(files("ray.autoscaler").joinpath("ray-schema.json").read_text()))


@pytest.mark.parametrize("name", NODE_TYPES)
def test_each_node_is_a_valid_ec2_request_with_a_role(name):
    request = get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    [spot] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)
    for market in ({}, yaml.safe_load(spot)):
        validate_parameters({**NODE_TYPES[name]["node_config"], **market, "MinCount": 1, "MaxCount": 1}, request)
    assert NODE_TYPES[name]["node_config"]["IamInstanceProfile"]["Name"]


def test_the_head_does_no_work_and_gpu_workers_scale_from_zero():
    head, *workers = nodes_in_config(CONFIG)
    placement = plan(ExecutionOptions(), [head], [head, *workers], None)
    assert (head.cpus, head.gpus) == (0, 0)
    assert (placement.use_gpu, placement.workers) == (True, 8)
    training = plan(ExecutionOptions(), [head], [head, *workers], 128)
    assert (training.workers, training.on_one_node) == (4, True)


def test_the_dashboard_is_on_loopback():
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(CONFIG["head_start_ray_commands"])) == ["127.0.0.1"]


def test_both_clusters_name_the_image_that_has_the_pinned_ray():
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in constraints if not line.startswith("#"))
    assert pins["torch"] == "2.13.0"
    assert f"FROM rayproject/ray:{pins['ray']}-" in (ROOT / "Dockerfile").read_text()
    job = yaml.safe_load((ROOT / "kuberay.yaml").read_text())["spec"]
    [head] = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    assert (job["rayClusterSpec"]["rayVersion"], head["image"]) == (pins["ray"], CONFIG["docker"]["image"])


def test_a_ray_job_ends_after_its_own_deadline_and_before_the_next_night():
    job = yaml.safe_load((ROOT / "kuberay.yaml").read_text())["spec"]
    [hours] = re.findall(r"--deadline (\d+)h", job["entrypoint"])
    assert int(hours) + job["preRunningDeadlineSeconds"] / 3600 < job["activeDeadlineSeconds"] / 3600 < 24
