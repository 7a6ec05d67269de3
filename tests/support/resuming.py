"""One check of resuming, for anything that can be iterated, saved and restored."""

import json


def assert_resumes_everywhere(begin, resume, values):
    """Interrupt a run after each of its elements, and before the first.

    `begin()` returns an iterator and a function that saves its place. `resume(saved)` returns an iterator
    over the rest, made anew. `values(element)` is what must be equal. Returns the uninterrupted run.
    """
    iterator, save = begin()
    saved, whole = [save()], []
    for element in iterator:
        whole.append(values(element))
        saved.append(save())
    assert whole, "an empty run would show nothing"
    for position, place in enumerate(saved):
        assert [values(element) for element in resume(place)] == whole[position:], f"after {position}"
    return whole


def through_json(state):
    return json.loads(json.dumps(state))
