"""A worker that prints the bytes that gsbp reports, beside those that crossed the link."""

import json
import sys

import torch.distributed as dist

from gsbp_ray.compression.checks.agreement import digest
from harness.hosts import bytes_on_the_link
from tests.support.scripts import Script, mlp

dist.init_process_group("gloo")
form, setting = sys.argv[1], json.loads(sys.argv[2])
script = Script(form, mlp(width=2500), ratio=100, workers_per_replica=setting)
script.train(dist.get_rank(), 2)
dist.barrier()
before, counted_before = script.exchange.stats(), bytes_on_the_link()
script.train(dist.get_rank(), 10, first=2)
dist.barrier()
counted, after = (bytes_on_the_link() - counted_before) / 2, script.exchange.stats()

digests = [None] * dist.get_world_size()
dist.all_gather_object(digests, digest([script.weights()]))
report = {
    "counted": counted,
    "reported": after.bytes_sent - before.bytes_sent,
    "dense": after.dense_bytes - before.dense_bytes,
    "replicas": after.replicas,
    "digests": digests,
}
print(json.dumps(report))
dist.destroy_process_group()
