"""Ray's private interfaces are as `cluster/ray_internals.py` takes them to be."""

import dataclasses
import inspect
import pkgutil
import re

import pytest

from harness.service import REPOSITORY

TRAIN = "ray.train.v2._internal."
TRAINER = "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer."
POLICY = f"{TRAIN}execution.scaling_policy:ElasticScalingPolicy."
# Each with the arguments or the fields that are relied on, in their order.
USED = {
    "ray._private.state:GlobalState.get_draining_nodes": ["self"],
    "ray._private.state:available_resources_per_node": [],
    "ray.experimental.internal_kv:_internal_kv_put": ["key", "value", "overwrite"],
    "ray.experimental.internal_kv:_internal_kv_get": ["key"],
    "ray.experimental.internal_kv:_internal_kv_del": ["key"],
    f"{TRAIN}execution.context:get_train_context": [],
    f"{TRAIN}execution.context:TrainContext": ["preemption_context"],
    f"{TRAIN}execution.preemption:PreemptionContext": ["preemption_info"],
    f"{TRAIN}callbacks:DatasetsCallback": [],
    f"{TRAIN}callbacks.placement_group_callback:PlacementGroupCleanerCallback": [],
    f"{TRAINER}_initialize_and_run_controller": ["self", "controller_init_kwargs"],
    f"{TRAINER}_create_default_callbacks": ["self"],
    f"{POLICY}make_decision_for_running_worker_group": [
        "worker_group_state",
        "worker_group_status",
    ],
    f"{POLICY}_get_reserved_resources": ["self"],
    "ray.train.v2.api.config:ScalingConfig._resources_per_worker_not_none.fget": ["self"],
}


@pytest.mark.parametrize("name", USED)
def test_it_is_still_there_and_takes_the_same(name):
    found = pkgutil.resolve_name(name)
    if dataclasses.is_dataclass(found):
        names = [field.name for field in dataclasses.fields(found)]
    else:
        names = list(inspect.signature(found).parameters)
    assert [each for each in names if each in USED[name]] == USED[name], f"it now has {names}"


def test_a_workers_error_is_still_wrapped_so():
    from gsbp_ray.cluster.ray_internals import as_raised, why_unhealthy

    wrapper = pkgutil.resolve_name(f"{TRAIN}exceptions:UserExceptionWithTraceback")
    assert as_raised(wrapper(error := KeyError(), "its traceback")) is error
    unhealthy = pkgutil.resolve_name(f"{TRAIN}exceptions:WorkerHealthCheckFailedError")
    assert why_unhealthy(unhealthy("it has died", error)) is error


def test_no_other_file_uses_any():
    private = re.compile(r"\bray\.[\w.]*\b(_[a-z]|experimental)|from ray\S* import _")
    sources = [*REPOSITORY.glob("gsbp_ray/**/*.py"), *REPOSITORY.glob("api/**/*.py")]
    assert [path.name for path in sources if private.search(path.read_text())] == [
        "ray_internals.py"
    ]
