"""Sites divide only the data that they have in common, and sparse updates raise no alarm."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import gsbp_ray
from gsbp_ray.exchange.hub.client.fingerprint import fingerprint, spread_samples
from gsbp_ray.exchange.hub.protocol.messages import Holds
from gsbp_ray.exchange.hub.server.shares import Shares
from gsbp_ray.runs.store.hub_folder import HubFolder


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def train_rows(code, rows, table_rows=128, is_used_up=False):
    """Returns the rows of its first epoch."""
    torch.manual_seed(0)
    table = nn.Embedding(table_rows, 64)
    loader = gsbp_ray.site_loader(DataLoader(Stream(iter(rows) if is_used_up else rows), 4))
    optimizer = gsbp_ray.CompressedOptimizer(
        torch.optim.AdamW(table.parameters()), table, join=code
    )
    batches = list(loader)
    for batch in batches * 6:
        optimizer.zero_grad()
        table(batch).square().mean().backward()
        optimizer.step()
    optimizer.finish()
    return torch.cat(batches).tolist()


@pytest.mark.parametrize(("table_rows", "is_used_up"), [(128, False), (20_000, True)])
def test_each_site_trains_on_all_of_a_stream_of_its_own(hub, table_rows, is_used_up):
    streams = range(64), range(64, 128)
    sites = [hub.site(train_rows, rows, table_rows, is_used_up) for rows in streams]
    assert [site.result() for site in sites] == [list(rows) for rows in streams]


def test_only_the_sites_with_the_same_stream_divide_it(start_hub):
    hub = start_hub(min=3)
    sites = [hub.site(train_rows, rows) for rows in (range(64), range(64), range(64, 128))]
    seen = [site.result() for site in sites]
    assert list(map(len, seen)) == [32, 32, 64]
    assert sorted(row for rows in seen for row in rows) == list(range(128))


def test_a_late_site_takes_a_free_part_or_else_a_new_one_also_from_a_new_hub(tmp_path):
    def places(tokens, connected):
        shares = Shares(HubFolder(tmp_path), least_sites=2)
        for token in tokens:
            shares.ask(token.encode(), Holds(token, "the same data"), now=0)
        return [(share.place, share.parts) for _, share in shares.answer(connected, False, now=0)]

    assert places("a", connected="") == []
    assert places("ab", connected="") == [(0, 2), (1, 2)]
    assert places("c", connected="ab") == [(2, 2)]
    assert places("d", connected="bc") == [(0, 2)]


class Augmented:
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return {"image": torch.rand(3) + self.first + index, "label": "cat"}


def test_random_augmentation_does_not_hide_that_data_are_the_same():
    state = torch.get_rng_state()
    first, same, other = (fingerprint(spread_samples(Augmented(at))) for at in (0, 0, 100))
    assert first == same != other
    assert torch.equal(state, torch.get_rng_state())
