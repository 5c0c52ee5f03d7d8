from collections.abc import Iterator
from typing import get_args

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gsbp_api.dependencies import Service, TheService
from gsbp_api.ray_jobs import RayUnavailableError
from gsbp_api.schemas import Health, Job
from gsbp_ray.records.ratios import OVERALL_RATIO, STEPS_RATIO
from gsbp_ray.records.run import State
from gsbp_ray.spec.job import total_of

router = APIRouter(tags=["service"])

_JOB_GAUGES = {
    "step": ("Steps done", lambda job: job.progress.step),
    "loss": ("The latest training loss", lambda job: job.summary.loss),
    "score": ("The latest accuracy, mAP or validation loss", lambda job: job.summary.score),
    "overall_ratio": (OVERALL_RATIO, lambda job: job.summary.overall_ratio),
    "compression_ratio": (STEPS_RATIO, lambda job: job.summary.compression_ratio),
    "sent_bytes": ("Sent by each worker's steps so far", lambda job: job.summary.bytes_sent),
    "step_seconds": (
        "The mean step",
        lambda job: job.summary.step_ms and job.summary.step_ms / 1e3,
    ),
}


@router.get("/healthz", responses={503: {"model": Health}})
def get_health(service: TheService, response: Response) -> Health:
    """503 while Ray, the storage or the database fails. Without Ray, jobs are accepted and wait."""
    health = _health(service)
    response.status_code = 503 if health.reason else 200
    return health


@router.get("/metrics", response_class=PlainTextResponse)
def get_prometheus_metrics(service: TheService) -> Response:
    """For Prometheus."""
    return Response(generate_latest(_Gauges(service)), media_type=CONTENT_TYPE_LATEST)


def _health(service: Service) -> Health:
    reason, resources = service.monitor.trouble, None
    try:
        resources = total_of(service.ray.nodes(timeout_s=5))
    except RayUnavailableError as error:
        reason = str(error)
    return Health(
        status="degraded" if reason else "ok",
        reason=reason,
        ray_address=service.ray.address,
        resources=resources,
    )


class _Gauges(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[GaugeMetricFamily]:
        health, counts = _health(self._service), self._service.store.counts()
        yield GaugeMetricFamily("gsbp_healthy", "1 if /healthz is ok", int(health.status == "ok"))
        resources = GaugeMetricFamily("gsbp_cluster_resources", "Of all nodes", labels=["resource"])
        for name, amount in (health.resources or {}).items():
            resources.add_metric([name], amount)
        yield resources
        jobs = GaugeMetricFamily("gsbp_jobs", "Jobs in each state", labels=["state"])
        for state in get_args(State):
            jobs.add_metric([state], counts.get(state, 0))
        yield jobs

        running = [Job.model_validate(row) for row in self._service.store.in_states("running")]
        for name, (meaning, read) in _JOB_GAUGES.items():
            gauge = GaugeMetricFamily(f"gsbp_job_{name}", meaning, labels=["id", "name"])
            for job in running:
                if (value := read(job)) is not None:
                    gauge.add_metric([job.id, job.name], value)
            yield gauge
