"""One file for each kind of data."""

from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.tasks import NAMED_SETS, TaskName
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.samples import Source
from gsbp_ray.workloads.data.sources.coco import open_coco
from gsbp_ray.workloads.data.sources.image_folder import open_image_folder
from gsbp_ray.workloads.data.sources.named import open_digits, open_named
from gsbp_ray.workloads.data.sources.own import open_own
from gsbp_ray.workloads.data.sources.parquet import open_parquet
from gsbp_ray.workloads.data.sources.table import open_table
from gsbp_ray.workloads.data.sources.voc import open_voc
from gsbp_ray.workloads.data.sources.webdataset import open_webdataset
from gsbp_ray.workloads.data.sources.yolo import open_yolo

# Of images. Text needs its model's tokenizer, so its task opens it.
_OPENERS = {
    "digits": open_digits,
    **dict.fromkeys(NAMED_SETS, open_named),
    "image_folder": open_image_folder,
    "parquet": open_parquet,
    "csv": open_table,
    "webdataset": open_webdataset,
    "voc": open_voc,
    "coco": open_coco,
    "yolo": open_yolo,
}


def open_source(spec: DataSpec, task: TaskName, roots: DataRoots, findings: Findings) -> Source:
    if spec.name in _OPENERS:
        return _OPENERS[spec.name](spec, roots, findings)
    return open_own(spec, task, roots)
