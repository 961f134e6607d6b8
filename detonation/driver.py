"""This module exports all that a driver needs of the package, beyond its public names.

A driver is code that carries out the collectives which schemes ask for, or prices them.

`simulator` imports nothing else of it, which `make lint` enforces. These names are not public, and
may change with any release.

To run schemes on ranks of your own kind
    `Engine` is one rank's optimizer. Give each `step` a `StepInput`, with each tensor cut as its
    `Layout` says, and a `Transport`, whose `start` returns a `Handle` for a collective along an
    `Axis`. The engine counts its `Traffic`. A newcomer starts from `mean_of` the others.
    The transport's shares are `relative_shares`, which tell whether a plan `is_weighted`.
    `convolution_weights` finds the tensors whose layouts must not be stacks.
    `bundle_size` is how many elements to work on at a time.
To run a stage without an engine
    Start a `StageRun` on a shard with its `States`, inside `in_full_precision`, and `coalesce` what
    it asks for. `not_finite` finds the gradients that it must not be given.
To price schemes without running them
    `make_plan` gives the `Plan` that the engine would carry out: `PlannedStage`s, each with its
    `Timing` and `Message`s. A `MetaShard` plays one `StageRun` by itself.
    Inside `using_kernels`, it takes the kernels that a GPU would.
    `find_blocks` says what FSDP would gather at a time.
To read options as `prepare` does
    `read_groups` reads `ParamGroups`, given `parameter_names`. `whole_number`, `number`, `flag` and
    `one_of` check single options. `written` says which of a method's `Options` the user chose,
    and `with_written` carries that over to a copy. `read_value` reads one option's text,
    and `write_only` writes a text with chosen options.
    `assign_schemes` lets schemes choose by each tensor's `Role`, which `roles_in`,
    `roles_by_name` or `role_of_shape` finds, and `log_notes` tells the user what they chose.
To name a user's classes
    `qualified_text` is a scheme's text for a stored file, and reading it raises
    `UndefinedNameError` until its classes are defined. Earlier releases stored `bare_text`, for
    which there is `warn_if_ambiguous`.
    `run_files` runs each `FILE_REFERENCE` in a text, by `load_file` and `find_in`, and leaves a
    `numbered_name` for `resolve` to read. With `runnable_name`, `write` writes such references.
    Inside `without_notices`, reading a name that several classes have says nothing.
    `where_raised` finds an error's line in such a file.
To work beside the backend on real ranks
    `gather` and `require_agreement` span ranks, and `local_part` is a rank's shard of a tensor.
    Inside `naming_lost_peers`, a dead or silent rank gives one plain error.
    `ORDERED_LAUNCHES` is the variable to set before NCCL starts.
    `generations_in` lists a checkpoint's saves; without one, `load` raises `NoCheckpointError`.
To follow nodes that come and go
    `serve` starts a rendezvous. A run's log, of version `LOG_FORMAT`, lists each `Change` of
    members. One comes only at a step that `has_vote`, given a plan's `arrivals`, and no sooner
    than `DEAD_SECONDS` after a node has died. A run has up to `MOST_NODES`. A newcomer from a
    bucket takes its `local_states` from an earlier step, and is to `start_from_agreed_copy`. An
    exchange through a bucket makes `REQUESTS_IN_TURN`.
"""

# ruff: noqa: F401
from detonation.backend.agreement import gather, require_agreement
from detonation.backend.blocks import find_blocks
from detonation.backend.elastic.bucket.membership import REQUESTS_IN_TURN
from detonation.backend.elastic.options import MOST_NODES
from detonation.backend.elastic.quorum import DEAD_SECONDS
from detonation.backend.elastic.rendezvous import serve
from detonation.backend.elastic.vote_schedule import arrivals, has_vote
from detonation.backend.groups import ParamGroups, parameter_names, read_groups
from detonation.backend.hazards import ORDERED_LAUNCHES
from detonation.backend.member_log import FORMAT as LOG_FORMAT
from detonation.backend.member_log import Change
from detonation.backend.placement import local_part
from detonation.backend.transport import naming_lost_peers
from detonation.checkpoint.folder import NoCheckpointError, generations_in
from detonation.core.arithmetic import in_full_precision
from detonation.core.engine import Engine, Handle, StepInput, Traffic, Transport
from detonation.core.exchange import Axis, Message, Timing
from detonation.core.gradients import not_finite
from detonation.core.layout import Layout, bundle_size, convolution_weights
from detonation.core.newcomer import local_states, start_from_agreed_copy
from detonation.core.plan import Plan, PlannedStage, make_plan
from detonation.core.scheme import assign_schemes, log_notes
from detonation.core.shares import is_weighted, relative_shares
from detonation.core.state import States, mean_of
from detonation.core.supervision import StageRun, coalesce
from detonation.core.tracing import MetaShard
from detonation.kernels import using_kernels
from detonation.settings.checks import flag, number, one_of, whole_number
from detonation.settings.names import UndefinedNameError, numbered_name, without_notices
from detonation.settings.options import Options, with_written, write, write_only, written
from detonation.settings.roles import Role, role_of_shape, roles_by_name, roles_in
from detonation.settings.text import (
    bare_text,
    qualified_text,
    read_value,
    resolve,
    warn_if_ambiguous,
)
from detonation.settings.user_files import (
    FILE_REFERENCE,
    find_in,
    load_file,
    run_files,
    runnable_name,
    where_raised,
)
