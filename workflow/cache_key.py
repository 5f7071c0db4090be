"""The key under which a cached step's result is kept: everything that its handler can see."""

from hashlib import sha256

from .codec import Json, decode, recode
from .declaration import TaskDeclaration
from .definition import StepSpec
from .run import Run


def cache_key(run: Run, spec: StepSpec, declared: TaskDeclaration | None, leading: Json | None) -> str:
    version = (declared and declared.version) or [run.definition.name, run.definition.version]
    own = sorted(_readable(run, spec, declared, leading).items())
    # A handler that takes a Context can read the step's metadata too.
    metadata = spec.metadata if declared is None or declared.reads_everything else None
    digest = sha256(
        recode([run.tenant, spec.task, version, spec.args, spec.payload, metadata, leading, own]).encode()
    )
    digest.update(_ancestry(run, spec))
    return digest.hexdigest()


def _readable(
    run: Run, spec: StepSpec, declared: TaskDeclaration | None, leading: Json | None
) -> dict[str, Json]:
    """The part of the run's own context that can reach the handler."""
    if declared is None or declared.reads_everything or declared.parameters is None:
        return run.context.own_values()
    by_position = (leading is not None) + len(decode(spec.args or "[]"))
    payload = decode(spec.payload)
    values = (
        (parameter.name, run.context.own_value(parameter.name))
        for place, parameter in enumerate(declared.parameters)
        if not (parameter.positional and place < by_position) and parameter.name not in payload
    )
    return {name: value for name, value in values if value is not None}


def _ancestry(run: Run, spec: StepSpec) -> bytes:
    """Covers every ancestor's result. Each step's digest folds in its predecessors', and is made once."""
    lineage = run.lineage = run.lineage or {}

    def folded(of: StepSpec) -> bytes:
        return b"".join(sorted(lineage[index] for index in of.predecessors))

    unvisited = list(spec.predecessors)
    while unvisited:
        step = run.steps[unvisited.pop()]
        if step.spec.index in lineage:
            continue
        missing = [index for index in step.spec.predecessors if index not in lineage]
        if missing:
            unvisited += (step.spec.index, *missing)
        else:
            own = recode([step.spec.name, step.result]).encode()
            lineage[step.spec.index] = sha256(own + folded(step.spec)).digest()
    return folded(spec)
