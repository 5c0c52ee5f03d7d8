from gsbp_ray.records.run import Metric

_ZEROS = {name: 0 for name, field in Metric.model_fields.items() if field.is_required()}


def metric(step, **fields):
    return Metric(**_ZEROS | {"step": step, "loss": 1.0} | fields)
