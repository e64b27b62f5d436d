"""Any job, and any way to train it."""

import math

import torch
from hypothesis import strategies as st
from torch import nn

import purescale as ps
from purescale.layout.axes import AXES
from purescale.testing import synchronous_schedules, tensor_plans
from tests.jobs.model import EXPERTS, MAX_STAGES, Block, Job, Plan, build
from tests.jobs.rules import CLIPS, RULES

LEGS = 2, 1  # The steps before and after the restore.
FROZEN = [None, r"(0|5)\.weight", r"[0-2]\..*|5\.weight", r"[24]\.inner\..*", r"[^3]\..*", r".*\.bias"]
NARROW = [torch.float32, torch.bfloat16, torch.float16]
# The stages that each kind can put on a device.
KINDS = {
    **dict.fromkeys(["gpipe", "1f1b", "zb_h2"], (1,)),
    **dict.fromkeys(["zb_v", "v_half", "dualpipe_v"], (2,)),
    **dict.fromkeys(["interleaved_1f1b", "looped_bfs", "zb_h1"], (1, 2, 3)),
    "auto": (1, 2),
}


@st.composite
def jobs(draw):
    scaled, top_k = draw(st.booleans()), draw(st.sampled_from([0, 1, 2, 0, 0, EXPERTS]))
    return Job(
        top_k=top_k,
        heads=0 if top_k else draw(st.sampled_from([2, 1, 3, 0])),
        distils=draw(st.sampled_from([False, False, True])),
        grouped=draw(st.sampled_from([True, True, False])),
        tied=draw(st.booleans()),
        chained=draw(st.booleans()),
        dtype=draw(st.sampled_from([torch.float64, torch.float64, torch.float32])),
        frozen=draw(st.sampled_from(FROZEN)),
        rule=draw(st.sampled_from(list(RULES))),
        clip=draw(st.sampled_from(list(CLIPS))),
        scaled=scaled,
        overflow=draw(st.none() | st.integers(0, sum(LEGS) - 1)) if scaled else None,
    )


@st.composite
def meshes(draw, costly):
    """Any axes in any order, and now and then two ranks along four or five of them."""
    axes, mesh = draw(st.permutations(list(AXES))), {}
    if costly and draw(st.integers(0, 59)) == 30:
        return dict.fromkeys(axes[:4] if draw(st.booleans()) else [x for x in axes if x != "expert"], 2)
    # An example's cost grows faster than its ranks.
    most = draw(st.sampled_from([4, 2, 4, 3, *[8, 6] * costly]))
    for axis in axes[: draw(st.integers(1, len(axes)))]:
        sizes = [2, 1, 2, 4] if axis == "expert" else [2, 1, 2, 3, 4]
        mesh[axis] = draw(st.sampled_from([n for n in sizes if n * math.prod(mesh.values()) <= most]))
    return mesh


@st.composite
def named_schedules(draw, devices):
    counts = {kind: [n for n in KINDS[kind] if n * devices <= MAX_STAGES] for kind in KINDS}
    kind = draw(st.sampled_from([kind for kind in KINDS if counts[kind]]))
    sizes = {
        "microbatches": draw(st.integers(1, 4)),
        "stages_per_device": draw(st.sampled_from(counts[kind])),
    }
    return ps.schedule_microbatches(kind, devices=devices, **sizes)


def schedules(devices):
    any_valid = synchronous_schedules(devices=devices, max_stages=MAX_STAGES, max_microbatches=3)
    return named_schedules(devices) | any_valid


@st.composite
def plans(draw, job, costly):
    mesh = draw(meshes(costly))
    places = math.prod(size for axis, size in mesh.items() if AXES[axis].takes_rows)
    schedule = draw(schedules(mesh["pipe"])) if "pipe" in mesh else None
    plan = Plan(
        mesh,
        rows=tuple(draw(st.sampled_from([3, 0, 1, 2, 5])) for _ in range(places)),
        zero=draw(st.sampled_from([3, 2, 1, 0, *[None] * (schedule is None)])),
        schedule=schedule,
        microbatches=schedule.microbatches if schedule else draw(st.integers(1, 3)),
        remat=draw(st.sampled_from([None, Block, r"\d\.inner", nn.Linear])),
        remat_policy=draw(st.sampled_from(["full", "selective"])),
        compile=draw(st.sampled_from([False] * 6 + ["1", Block] * costly)),
        compiler=draw(st.sampled_from(["eager", "aot_eager"])),
        donate=draw(st.booleans()),
        named=list(mesh) not in (["data"], ["pipe"]) or draw(st.booleans()),
        has_aux=draw(st.booleans()),
        waits_for_save=draw(st.booleans()),
    )
    if plan.zero is None:
        return plan
    if "tensor" in mesh and draw(st.booleans()):
        plan = plan._replace(tensor_plan=draw(tensor_plans(ps.functional(build(job, None))[1])))
    # Each Linear as a unit would split the tie, which is refused.
    fine = [Block, r"\d\.inner", *[nn.Linear] * (not job.tied)]
    return plan._replace(
        offload=draw(st.booleans()),
        compute_dtype=draw(st.none() | st.sampled_from(NARROW)),
        reduce_dtype=draw(st.sampled_from([None] * 6 + NARROW)),
        units=draw(st.sampled_from([None, Block, fine])),
        bucket_bytes=draw(st.sampled_from([2**20, 2**20, 300])),
        prefetch=draw(st.sampled_from([1, 1, 0, 3])),
        spread_experts=draw(st.sampled_from([True, True, False])),
    )


def examples(costly=True):
    """A job, its plan, and the plan in which it resumes. Compilation and large meshes are `costly`."""
    return jobs().flatmap(lambda job: st.tuples(st.just(job), plans(job, costly), plans(job, costly)))
