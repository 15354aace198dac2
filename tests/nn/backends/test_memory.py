import pytest
import torch

from grukit import nn
from grukit.nn.backends import memory


def test_saved_memory_is_lent_again_only_when_no_view_of_it_is_left():
    first = memory.recycler(torch.float32, 1234, 567)()
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = memory.recycler(torch.float32, 1234, 567)()
    assert second.data_ptr() != address
    del view
    assert memory.recycler(torch.float32, 1200, 567)().data_ptr() == address


def test_graphs_that_overlap_in_time_keep_their_own_values():
    theirs, ours, inputs = torch.nn.GRU(5, 32), nn.GRU(5, 32), torch.randn(6, 40, 32, 5, requires_grad=True)
    ours.load_state_dict(theirs.state_dict())
    gradients = []
    for layer in (theirs, ours):
        losses = [layer(x)[0].square().sum() for x in inputs[:3]]
        for x in inputs[3:]:
            losses.append(layer(x)[0].square().sum())
            gradients.append(torch.autograd.grad(losses.pop(0), layer.weight_hh_l0))
    torch.testing.assert_close(gradients[3:], gradients[:3], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("steps", [1, 9])
@pytest.mark.parametrize("which", ["x", "state", "weight"])
def test_a_storage_that_was_cut_short_is_refused(which, steps):
    layer, x, state = nn.GRU(5, 32), torch.randn(steps, 3, 5), torch.randn(1, 3, 32)
    storage = {"x": x, "state": state, "weight": layer.weight_hh_l0}[which].untyped_storage()
    storage.resize_(storage.nbytes() - 4)
    with torch.no_grad(), pytest.raises((ValueError, RuntimeError), match=r"cut short|storage"):
        layer(x, state)


def test_the_gradients_of_a_step_outlast_later_steps_that_reuse_memory():
    ours, theirs, x = nn.GRUCell(8, 256), torch.nn.GRUCell(8, 256), torch.randn(3, 2, 8)
    theirs.load_state_dict(ours.state_dict())
    found = []
    for cell in (ours, theirs):
        cell(x[0], cell(x[1]).detach()).sum().backward()
        later = [torch.autograd.grad(cell(each, cell(each)).sum(), cell.weight_hh)[0] for each in x]
        found.append([cell.weight_hh.grad.clone(), *later])
        cell.zero_grad(set_to_none=False)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
