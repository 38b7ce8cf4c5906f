import pytest

COUNTS = [12, 60, 0, 23, 1]


def test_deferred_resampling_is_the_base_run_until_the_switch(train_tiny):
    recipes = "square_root", "deferred_resampling(start=0.5) + square_root"
    base, deferred = (
        [r["loss"] for r in train_tiny(recipe, epochs=4).history] for recipe in recipes
    )
    assert [a == b for a, b in zip(base, deferred, strict=True)] == [True, True, False, False]
    assert train_tiny("deferred_resampling").logit_prior[[0, 1, 3, 4]].std() < 1e-6


@pytest.mark.parametrize("recipe", ["smote", "smote(inputs=True)"])
def test_smote_balances_the_stage_but_not_the_counts(train_tiny, recipe):
    run = train_tiny(recipe)
    assert run.train_counts.tolist() == COUNTS
    assert run.logit_prior[[0, 1, 3, 4]].std() < 1e-6
