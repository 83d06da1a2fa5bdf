import io

from rich.console import Console

from reknit.demo.flight import scenario


def test_the_cheap_flight_is_booked_exactly_once():
    screen = io.StringIO()
    result = scenario.play(Console(file=screen), pace=0)
    assert (result["bookings"], result["holds"]) == ([{"flight": "S4 222", "price": 320}], ["S4 222"])
    assert (result["recovered"], result["run"]["status"]) == (True, "ok")
    told = [line[:10].strip() for line in screen.getvalue().splitlines()]
    story = ["drift", "pause", "reject", "roll back", "replan", "book"]
    assert [label for label in told if label in story] == story
