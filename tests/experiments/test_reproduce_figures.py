from recam.experiments.reproduce_figures import Part, figure_of


def part(*answers):
    return Part(list(answers), labelled=2, run="run", unchanged=[])


def test_the_folds_are_calibrated_together_and_the_seeds_each_alone():
    too_sure, too_unsure = part((0.75, True), (0.75, False)), part((0.75, True), (0.75, True))
    assert figure_of([[too_sure, too_unsure]]).items() >= {"accuracy": 0.75, "calibration_error": 0}.items()
    assert figure_of([[too_sure], [too_unsure]]).items() >= {"accuracy": 0.75, "calibration_error": 0.25}.items()


def test_an_abstention_is_wrong_and_has_no_confidence():
    assert figure_of([[part((0.5, True))]]).items() >= {"accuracy": 0.5, "calibration_error": 0.5}.items()
    assert figure_of([[part()]]).items() >= {"accuracy": 0, "calibration_error": None}.items()
