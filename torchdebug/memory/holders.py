"""Attributes each storage to the one variable, its holder, that best explains why it is alive."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import torch
from torch.autograd.graph import Node

from torchdebug._torch_private.graph import number_of
from torchdebug._torch_private.storages import (
    field_of,
    gradient_of,
    graph_of,
    has_memory,
    storages_of,
    viewed_bytes,
)
from torchdebug._util.describe import is_tensor
from torchdebug.memory.census import Address, Deadline, enter, kept_by, undisturbed
from torchdebug.memory.naming import Name, Namer
from torchdebug.memory.reach import Search
from torchdebug.memory.scopes import RootSet, Tier
from torchdebug.reports.memory import Role

# The shares of the time limit by which each stage must be over. The rest is for the caller.
_SEARCHED = 0.55
_NAMED = 0.7
_GRAPHS_READ = 0.85
_ROLES = list(Role)


class HolderKey(NamedTuple):
    """Identifies a holder: its full name, and the variable and function where that name starts."""

    name: str
    variable: str
    function: str
    tier: Tier

    def __str__(self) -> str:
        return f"{self.name} in {self.function}()" if self.function else self.name


@dataclass
class Holding:
    """What one holder is charged for on one device."""

    sizes: Counter[Role] = field(default_factory=Counter)
    storages: int = 0
    shared: int = 0
    sharers: Counter[HolderKey] = field(default_factory=Counter)
    behind_views: int = 0
    """Bytes that are alive only because a much smaller view refers to their storage."""


@dataclass
class Graph:
    """The autograd nodes that one holder is charged for. They take host memory even after backward."""

    roots: list[Node] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    """Each node's sequence number, which tells when it was made."""
    sharers: set[HolderKey] = field(default_factory=set)


class _ClaimKind(IntEnum):
    """How a holder reaches a storage. Of several holders, the one with the lowest kind is charged."""

    OWNER = 0
    """The module or optimizer that it is part of."""
    TENSOR = 1
    ALIAS = 2
    GRAPH = 3


class _Claim(NamedTuple):
    who: HolderKey
    role: Role
    kind: _ClaimKind
    viewed: int


class Attribution:
    """Attributes each storage that the given variables can reach to exactly one holder.

    It finds the tensors, names them, and follows their autograd graphs to the saved tensors. Where several
    names reach a storage, one is charged and the others are listed as sharing it. It keeps storages and
    graphs alive, so drop it as soon as it has been read.
    """

    def __init__(
        self,
        scopes: Iterable[RootSet],
        deadline: Deadline,
        *,
        earliest_graph_first: bool = False,
        apart_from: Iterable[torch.Tensor] = (),
    ):
        """Where graphs overlap the latest tensor is charged, such as the loss, unless told otherwise.

        No one is charged for the storages of the tensors in `apart_from`.
        """
        self.storages: dict[Address, torch.UntypedStorage] = {}
        self.graphs: defaultdict[HolderKey, Graph] = defaultdict(Graph)
        self.nodes: dict[Node, HolderKey] = {}
        self.holdings: defaultdict[tuple[HolderKey, str], Holding] = defaultdict(Holding)
        self._claims: defaultdict[Address, list[_Claim]] = defaultdict(list)
        self._claim_counts: Counter[HolderKey] = Counter()
        with undisturbed():
            search = Search(scopes, deadline, _SEARCHED)
            namer = Namer(search)
            for place in search.found:
                if deadline.passed(_NAMED):
                    break
                for order, name in enumerate(namer.names(place)):
                    self._claim_by_name(place[0], name, is_alias=order > 0)
            for who in sorted(self.graphs, key=lambda who: self._graph_order(who, earliest_graph_first)):
                self._claim_graph(who, deadline)
            for tensor in apart_from:
                for storage in storages_of(tensor):
                    self._claims.pop((storage.device, storage.data_ptr()), None)
            for address, claims in self._claims.items():
                self._charge(address, claims)

    def _claim_by_name(self, item: torch.Tensor | torch.UntypedStorage, name: Name, is_alias: bool) -> None:
        who = HolderKey(name.text, name.root.name, name.root.scope.function, name.root.scope.tier)
        kind = _ClaimKind.ALIAS if is_alias else _ClaimKind.TENSOR
        if (name.closed and name.module) or name.within == "optimizer state":
            kind = _ClaimKind.OWNER
        self._claim_counts[who] += 1
        if not is_tensor(item):
            assert isinstance(item, torch.UntypedStorage)
            if has_memory(item):
                self._claim(item, _Claim(who, Role.OTHER, kind, item.nbytes()))
            return
        node = graph_of(item)
        role = _role(item, name)
        if name.within == "optimizer state" and role is Role.PARAMETERS:  # They are the state's keys.
            kind = _ClaimKind.ALIAS
        for storage in storages_of(item):
            self._claim(storage, _Claim(who, role, kind, viewed_bytes(item)))
        if (gradient := gradient_of(item)) is not None:
            for storage in storages_of(gradient):
                self._claim(storage, _Claim(who, Role.GRADIENTS, kind, storage.nbytes()))
            node = node or graph_of(gradient)
        if node is not None:
            self.graphs[who].roots.append(node)

    def _claim(self, storage: torch.UntypedStorage, claim: _Claim) -> None:
        self._claims[enter(storage, self.storages)].append(claim)

    def _graph_order(self, who: HolderKey, earliest_first: bool) -> tuple[int, int, int]:
        roots = self.graphs[who].roots
        latest = max(number_of(root) or 0 for root in roots)
        return (who.tier, -len(roots), latest) if earliest_first else (who.tier, -latest, -len(roots))

    def _claim_graph(self, who: HolderKey, deadline: Deadline) -> None:
        graph = self.graphs[who]
        pending: list[Node | None] = list(graph.roots)
        while pending:
            if (node := pending.pop()) is None:
                continue
            number = number_of(node)
            if (owner := self.nodes.get(node)) is not None:
                if owner != who and number is not None:
                    self.graphs[owner].sharers.add(who)
                continue
            if deadline.passed(_GRAPHS_READ):
                return
            self.nodes[node] = who
            if number is not None:
                graph.numbers.append(number)
            pending += [following for following, _ in node.next_functions]
            for tensor in kept_by(node):
                for storage in storages_of(tensor):
                    self._claim(storage, _Claim(who, Role.GRAPHS, _ClaimKind.GRAPH, storage.nbytes()))

    def _charge(self, address: Address, claims: list[_Claim]) -> None:
        size = self.storages[address].nbytes()

        def rank(claim: _Claim) -> tuple[int, int, bool, int]:
            is_partial_view = claim.viewed < size
            return claim.who.tier, claim.kind, is_partial_view, -self._claim_counts[claim.who]

        best = min(claims, key=rank)
        holding = self.holdings[best.who, str(address[0])]
        roles = [best.role, *(claim.role for claim in claims if claim.role is not Role.GRAPHS)]
        holding.sizes[min(roles, key=_ROLES.index)] += size
        holding.storages += 1
        others = {claim.who for claim in claims}
        if best.role is Role.GRAPHS:
            others |= self.graphs[best.who].sharers
        others.discard(best.who)
        if others:
            holding.shared += size
            holding.sharers.update(dict.fromkeys(others, size))
        viewed = sum(claim.viewed for claim in claims)
        if 2 * viewed < size:
            holding.behind_views += size - viewed


def _role(tensor: torch.Tensor, name: Name) -> Role:
    if name.within == "parameters" or issubclass(type(tensor), torch.nn.Parameter):
        return Role.PARAMETERS
    if name.within and field_of(tensor, "requires_grad"):
        return Role.PARAMETERS
    return Role.OPTIMIZER_STATE if name.within == "optimizer state" else Role.OTHER
