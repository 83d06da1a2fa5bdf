from decimal import Decimal

from reknit.guard.plans.entries import canonical_json
from reknit.guard.plans.shown_arguments import with_objects


class Thing:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)


class Slotted:
    __slots__ = ("amount", "unset")

    @property
    def balance(self):
        raise AssertionError("a property may do work")


def shown(**arguments):
    return with_objects(arguments, canonical_json(arguments))


def test_an_object_shows_what_it_holds_but_no_secret():
    money = Slotted()
    money.amount = Decimal("1.50")
    client = Thing(api_key="k", _private=1, url="postgres://me:pw@db/x", options={"Authorization": "b"})
    assert shown(payees=[Thing(money=money, client=client)], key="mine") == {
        "key": "mine",
        "payees": [
            {
                "<Thing>": {
                    "money": {"<Slotted>": {"amount": "1.50"}},
                    "client": {
                        "<Thing>": {
                            "api_key": "[masked]",
                            "url": "postgres://[masked]@db/x",
                            "options": {"Authorization": "[masked]"},
                        }
                    },
                }
            }
        ],
    }


def test_plain_data_a_ring_and_a_large_object():
    assert shown(price=1) is None
    ring = Thing(rows=list(range(1000)))
    ring.next = ring
    assert shown(ring=ring)["ring"]["<Thing>"]["rows"] == "<list>"
    assert shown(page=Thing(text="x" * 100_000))["page"].endswith("Thing object>")
