from fastapi import APIRouter, HTTPException

from gsbp_api.dependencies import TheFolder, TheJob
from gsbp_api.job_store import ConflictError
from gsbp_ray.runs.store.hub_folder import HubStatus

router = APIRouter(prefix="/v1/jobs/{job_id}/sites", tags=["sites"])


@router.get("")
def get_sites(job: TheJob, folder: TheFolder) -> HubStatus:
    """The job's hub, and each site's speed, link, share of the samples and absences."""
    return (job.spec.sites and folder.hub().read_status()) or HubStatus()


@router.delete("/{site}", status_code=202)
def remove_site(site: int, job: TheJob, folder: TheFolder) -> None:
    """Within a second or two, the hub tells that site to end, and goes on without it."""
    found = [each for each in get_sites(job, folder).sites if each.site == site]
    if not found:
        raise HTTPException(404, "the job has no such site")
    if not job.is_active:
        raise ConflictError(f"the job has ended; it is {job.state}")
    if found[0].is_host:
        raise ConflictError("that site is the job's own workers: stop the job instead")
    folder.hub().request_removal(site)
