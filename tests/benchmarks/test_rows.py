import gguf

import realizar_jax as rj
from benchmarks.row import Table
from benchmarks.rows import OTHER_GROUPS, TYPES, USUAL_GROUPS, all_rows
from benchmarks.shapes import FAMILIES
from realizar_jax.loading.presets import PRESETS


def test_every_family_and_type_has_a_row():
    assert {kind.name for kind in gguf.quants._type_traits} | {"F32", "F16"} <= set(TYPES)
    assert {family.model_type for family in rj.families.registered()} <= set(FAMILIES)
    assert all(PRESETS[preset].family == family for family, (preset, _) in FAMILIES.items())


def test_the_usual_rows_have_targets_and_the_others_have_none():
    assert {(row.group, any(row.target)) for row in all_rows(0)} == {
        (group, group in USUAL_GROUPS) for group in USUAL_GROUPS + OTHER_GROUPS
    }


def test_unseen_rows_share_no_shape_with_the_targets_and_change_with_the_seed():
    def shapes(*tables):
        return {row.ours.model.name.split(",")[0] for row in all_rows(0) if row.table in tables}

    assert shapes(Table.UNSEEN) & shapes(Table.TARGETS, Table.TYPES) == {"SmolLM2"}
    changed = [first for first, second in zip(all_rows(0), all_rows(1), strict=True) if first != second]
    assert {(row.table, row.ours.work) for row in changed} == {
        (Table.UNSEEN, "prefill"),
        (Table.UNSEEN, "continuation"),
    }
