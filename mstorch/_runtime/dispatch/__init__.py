"""One operator call: from its rule to a plan, and from the plan to a result."""

from . import functions
from .access import require_own_memory
from .bypass import (
    armed,
    check_armed,
    follow_debug_switch,
    refuse_transform,
    tripwire,
    without_tripwire,
)
from .entry import Intercept, dispatch, follow, watch_for_own_tensors, watch_for_sequences
from .execute import KERNEL_CALL, Fallback, OpEvent
from .inplace import (
    Replaced,
    after_write,
    before_write,
    has_copies,
    inherit,
    link,
    replace_with,
    replacement,
    reshape_in_place,
    run,
)
from .local_context import LocalContext, require
from .op_info import Access, name_of_function, op_info, written
from .op_plan import OpPlan, arrangement, name_of
from .operate import Constrained, SplitInputs, redistribute
from .pending import PartialSum, resolve, resolve_all, resolved
from .placement import UnplacedReads, laid_out_like, place, shard_in_place, stand_in, stand_ins_of
from .plan_cursor import Choice, OpKey, PlanCursor, interned, may_run_again
from .rule import (
    REWRITES,
    RULES,
    Example,
    Operand,
    Renamed,
    Rule,
    RuleCall,
    Sample,
    Strategy,
    declare,
    example,
    rewrite,
    spellings,
    takes,
)
from .sequences import is_sequence, sequence_rewrite
from .transforms import refuse_flex_attention
