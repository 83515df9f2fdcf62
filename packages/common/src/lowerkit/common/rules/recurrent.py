"""Unrolling recurrent layers, with one input projection for all time steps and one linear per step for all gates."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import torch

from ..rewrite import Editor, GraphModulePass, Replacement, Value, aten, decline, rule

type State = tuple[Value | None, ...]
"""The hidden state, and for an LSTM the cell state. None represents zeros, which need no computation."""


class Weights(NamedTuple):
    input_weight: Value
    state_weight: Value
    input_bias: Value | None = None
    state_bias: Value | None = None
    projection: Value | None = None


@rule(aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
def unroll_recurrent_layer(edit: Editor, x: Value, initial_state: Any, parameters: list[Value]) -> Replacement:
    """Replace `lstm`, `gru`, `rnn_tanh` or `rnn_relu` without dropout by its time steps, which share the weights."""
    root = edit.root
    if not x.numel:
        return None
    if root.train and root.dropout:
        return decline(f"dropout={root.dropout} between layers is random; export the model in eval mode")
    direction_count = 1 + root.bidirectional
    parameter_count = len(parameters) // (root.num_layers * direction_count)
    initial_state = initial_state if isinstance(initial_state, list) else [initial_state]
    x, final_states = edit.transpose(x, 0, 1) if root.batch_first else x, list[State]()
    for layer in range(root.num_layers):
        sequences = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            layer_parameters: list[Any] = parameters[index * parameter_count : (index + 1) * parameter_count]
            weights = Weights(
                *(layer_parameters if root.has_biases else [*layer_parameters[:2], None, None, *layer_parameters[2:]])
            )
            state = tuple(_omit_if_zero(edit.call(aten.select.int, tensor, 0, index)) for tensor in initial_state)
            states = _unroll_direction(edit, x, weights, state, is_reversed=direction == 1)
            final_states.append(states[-1])
            sequences.append(_emit_stack(edit, [step_state[0] for step_state in states][:: -1 if direction else 1]))
        x = edit.cat(sequences, 2)
    output = edit.transpose(x, 0, 1) if root.batch_first else x
    return output, *(_emit_stack(edit, tensors) for tensors in zip(*final_states))


@rule(aten.lstm_cell, aten.gru_cell, aten.rnn_tanh_cell, aten.rnn_relu_cell)
def decompose_recurrent_cell(edit: Editor, x: Value, initial_state: Any, *parameters: Any) -> Replacement:
    """Replace an LSTM, GRU or RNN cell with the operators of one time step."""
    if not x.numel:
        return None
    state = tuple(map(_omit_if_zero, initial_state if isinstance(initial_state, list) else [initial_state]))
    [state] = _unroll_direction(edit, edit.unsqueeze(x, 0), Weights(*parameters), state, is_reversed=False)
    return state if len(state) > 1 else state[0]


class UnrollRecurrentLayers(GraphModulePass):
    """Unrolls LSTM, GRU and RNN layers, with one input projection for all steps."""

    rules = (unroll_recurrent_layer, decompose_recurrent_cell)


def _unroll_direction(edit: Editor, x: Value, weights: Weights, state: State, *, is_reversed: bool) -> list[State]:
    """Emit one direction of one layer, and return the state after each time step in execution order."""
    op_name = edit.root.op.__name__
    cell_class = _LstmCell if op_name.startswith("lstm") else _GruCell if op_name.startswith("gru") else _RnnCell
    cell, states = cell_class(edit, weights), []
    for projected_input in cell.project_input(x)[:: -1 if is_reversed else 1]:
        state = cell.emit_step(projected_input, *state)
        states.append(state)
    return states


class _RnnCell:
    """An Elman RNN cell, and the base class of the gated cells."""

    def __init__(self, edit: Editor, weights: Weights) -> None:
        self.edit, self.hidden_size = edit, weights.state_weight.shape[1]
        self.weights = Weights._make(parameter and edit.fold(parameter) for parameter in self.prepare_weights(weights))

    def prepare_weights(self, weights: Weights) -> Weights:
        """Sum both biases into the input projection."""
        biases = [bias for bias in (weights.input_bias, weights.state_bias) if bias]
        total = self.edit.add(*biases) if len(biases) == 2 else next(iter(biases), None)
        return weights._replace(input_bias=total, state_bias=None)

    def project_input(self, x: Value) -> list[Any]:
        """Emit the input projection of the sequence `x`, and split it into time steps."""
        return _split_time_steps(self.edit, self.edit.linear(x, self.weights.input_weight, self.weights.input_bias))

    def emit_gates(self, x: Value, h: Value | None) -> Value:
        return self.edit.add(x, self.edit.linear(h, self.weights.state_weight)) if h else x

    def emit_step(self, x: Any, *state: Any) -> State:
        activation = aten.relu if "relu" in self.edit.root.op.__name__ else aten.tanh
        return (self.edit.call(activation, self.emit_gates(x, *state)),)


class _LstmCell(_RnnCell):
    @override
    def prepare_weights(self, weights: Weights) -> Weights:
        """Reorder the gates so that the input, forget and output gates are adjacent and share one sigmoid."""

        def reorder_gates(x: Value) -> Value:
            input_gate, forget_gate, candidate, output_gate = _emit_split(self.edit, x, [x.shape[0] // 4] * 4, 0)
            return self.edit.cat([input_gate, forget_gate, output_gate, candidate], 0)

        *gate_parameters, projection = super().prepare_weights(weights)
        return Weights._make([*(parameter and reorder_gates(parameter) for parameter in gate_parameters), projection])

    @override
    def emit_step(self, x: Any, *state: Any) -> State:
        edit, size, (h, c) = self.edit, x.shape[1] // 4, state
        gates, candidate = _emit_split(edit, self.emit_gates(x, h), [3 * size, size])
        input_gate, forget_gate, output_gate = _emit_split(edit, edit.call(aten.sigmoid, gates), [size] * 3)
        update = edit.mul(input_gate, edit.call(aten.tanh, candidate))
        c = edit.add(edit.mul(forget_gate, c), update) if c else update
        h = edit.mul(output_gate, edit.call(aten.tanh, c))
        return edit.linear(h, self.weights.projection) if self.weights.projection else h, c


class _GruCell(_RnnCell):
    @override
    def prepare_weights(self, weights: Weights) -> Weights:
        """Move the state bias into the input projection, except the candidate's part, which the reset gate scales."""
        if not weights.state_bias:
            return weights
        gates, candidate = _emit_split(self.edit, weights.state_bias, [2 * self.hidden_size, self.hidden_size], 0)
        input_part = self.edit.call(aten.constant_pad_nd, gates, [0, self.hidden_size], 0)
        state_part = self.edit.call(aten.constant_pad_nd, candidate, [2 * self.hidden_size, 0], 0)
        return super().prepare_weights(weights._replace(state_bias=input_part))._replace(state_bias=state_part)

    @override
    def project_input(self, x: Value) -> list[Any]:
        edit, (step_count, batch, _), sizes = self.edit, x.shape, [2 * self.hidden_size, self.hidden_size]
        projected = edit.linear(x, self.weights.input_weight, self.weights.input_bias)
        if batch > 1:
            return list(zip(*(_split_time_steps(edit, part) for part in _emit_split(edit, projected, sizes, 2))))
        tensors = _emit_split(edit, edit.reshape(projected, (1, projected.numel)), sizes * step_count)
        return list(zip(tensors[::2], tensors[1::2]))

    @override
    def emit_step(self, x: Any, *state: Any) -> State:
        edit, size, (gates, candidate), (h,) = self.edit, self.hidden_size, x, state
        bias = self.weights.state_bias
        state_candidate = bias and edit.slice(bias, 0, 2 * size, 3 * size)
        if h:
            state_gates, state_candidate = _emit_split(
                edit, edit.linear(h, self.weights.state_weight, bias), [2 * size, size]
            )
            gates = edit.add(gates, state_gates)
        reset_gate, update_gate = _emit_split(edit, edit.call(aten.sigmoid, gates), [size] * 2)
        new_state = edit.call(
            aten.tanh, edit.add(candidate, edit.mul(reset_gate, state_candidate)) if state_candidate else candidate
        )
        if h:
            return (edit.add(new_state, edit.mul(update_gate, edit.sub(h, new_state))),)
        return (edit.sub(new_state, edit.mul(update_gate, new_state)),)


def _emit_split(edit: Editor, x: Value, sizes: Sequence[int], axis: int = 1) -> Sequence[Value]:
    return edit.call(aten.split_with_sizes, x, sizes, axis) if len(sizes) > 1 else [x]


def _split_time_steps(edit: Editor, x: Value) -> list[Value]:
    step_count, batch, size = x.shape
    return list(_emit_split(edit, edit.reshape(x, (step_count * batch, size)), [batch] * step_count, 0))


def _emit_stack(edit: Editor, tensors: Sequence[Any]) -> Value:
    return edit.reshape(edit.cat(tensors, 0), (len(tensors), *tensors[0].shape))


def _omit_if_zero(x: Value) -> Value | None:
    return None if x.is_constant and not torch.any(x.constant) else x
