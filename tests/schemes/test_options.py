"""The text form of schemes, and the errors for bad options."""

import dataclasses

import pytest

import detonation as dt


@pytest.mark.parametrize(
    ("text", "scheme"),
    [
        ("demo", dt.DeMo()),
        ("demo:topk=8,wire=sign", dt.DeMo(topk=8, wire="sign")),
        (" DeMo : flat = True , update = AdamW ", dt.DeMo(flat=True, update=dt.AdamW())),
        ("random:fraction=1/3", dt.Random(fraction=1 / 3)),
        ("striding(fraction=0.01)", dt.Striding(fraction=0.01)),
        ("local-sgd:period=5", dt.LocalSGD(period=5)),
        (
            "diloco:period=30,compress=demo(topk=64),outer=sgd",
            dt.DiLoCo(period=30, compress=dt.DeMo(topk=64), outer="sgd"),
        ),
        (
            "des_loc:state_periods=(9,never),clip=none,inner=adamw(betas=(0.5,0.95),eps=1e-6)",
            dt.DesLoc(
                state_periods=[9, "never"], clip=None, inner=dt.AdamW(betas=[0.5, 0.95], eps=1e-6)
            ),
        ),
        ("desloc:inner=muon,state_periods=7", dt.DesLoc(inner="muon", state_periods=(7,))),
    ],
)
def test_text_form_round_trips(text, scheme):
    assert dt.parse_scheme(text) == scheme
    assert dt.parse_scheme(str(scheme)) == scheme
    assert hash(dt.parse_scheme(text)) == hash(scheme)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "unknown scheme ''; choose from .*demo, desloc, diloco, full"),
        ("dmeo", "unknown scheme 'dmeo'; choose from"),
        ("demo topk=3", "cannot read .* write name:option=value"),
        ("demo:top=3", "no option 'top'; its options are .*topk"),
        ("demo:topk", "topk needs a value"),
        ("demo:topk=1,topk=2", "given twice"),
        ("demo:topk=0", "topk must be a whole number of at least 1, not 0"),
        ("demo:topk=2.5", "topk must be a whole number"),
        ("demo:topk=true", "topk must be a whole number"),
        ("demo:chunk=100000", "from 1 to 4,096"),
        ("demo:wire=int3", "unknown wire 'int3'; choose from bf16, codebook2, .*int8, sign"),
        ("demo:flat=maybe", "true or false"),
        ("demo:beta=nan", r"beta must be a number in \[0, 1\]"),
        ("demo:update=adam", "unknown rule 'adam'; choose from adamw, adopt, lion, muon, sgd"),
        ("random:fraction=1/0", "fraction must be a number"),
        ("random:fraction=16", "fraction must be a number"),
        ("full:update=sgd(nesterov=true)", "above 0 for nesterov"),
        ("full:update=adamw(betas=0.9)", "two numbers"),
        ("diloco:compress=demo(topk=3", "unbalanced brackets"),
        ("diloco:compress=diloco", "unknown averager 'diloco'; choose from .*demo"),
        ("diloco:compress=demo(update=adamw)", "left at its default update and delay"),
        ("diloco:wire=sign", "wire must be one that keeps sizes"),
        ("diloco:period=4,delay=4", "delay must be below the period, which is 4"),
        ("diloco:period=4,fragments=5", "fragments must be a whole number from 1 to 4"),
        ("diloco:eager=true,delay=1", "exchange already takes a whole round"),
        ("gossip:eager=true", "partners change between rounds"),
        ("gossip:compress=demo", "since it is `Pair`"),
        ("sparseloco:compress=random", "topk, chunk and beta set it"),
        ("muloco:hidden=3", "True, False, or patterns"),
        ("powersgd:wire=sign", "wire must be one that keeps sizes"),
        ("desloc:state_periods=(3)", "one entry for each of the 2 states of adopt"),
        ("desloc:state_periods=(3,sometimes)", "never, reset, half-life"),
        ("localadam:state_periods=(3,4)", "all periods are equal"),
        ("demo:" + "(" * 5000, "at most 2000 characters"),
    ],
)
def test_bad_text_gets_one_line_that_names_the_cause(text, message):
    with pytest.raises(ValueError, match=message) as raised:
        dt.parse_scheme(text)
    assert "\n" not in str(raised.value)


def test_a_class_in_place_of_a_scheme_is_explained():
    with pytest.raises(ValueError, match=r"write DeMo\(\)"):
        dt.parse_scheme(dt.DeMo)


def test_schemes_are_frozen_and_keyword_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        dt.DeMo().topk = 3
    with pytest.raises(TypeError):
        dt.DeMo(3)


@pytest.mark.parametrize(
    "call",
    [lambda: dt.half_life(1), lambda: dt.psi(0, 1, 0.9), lambda: dt.drift_bounds(0, (0, 0), 1)],
)
def test_formulas_refuse_arguments_outside_their_range(call):
    with pytest.raises(ValueError, match="must be a number in"):
        call()
