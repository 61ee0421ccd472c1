"""Put a steady loop's instructions in an order that keeps the matrix pipe busy.

The products set the clock: time is the matrix pipe's cycles since the loop's start. Going back from
the products, every other instruction gets the time when it is due. Then the gaps between products
are filled. LDS accesses and barriers go as late as their latency allows, which saves registers;
global loads go as early as they can; and vector work is spread evenly, the most urgent first.
"""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from collections.abc import Iterator

from memhammer.arch.timing import SIMDS
from memhammer.backend.amd_loops.calls import COMPUTED, KEEP_ORDER
from memhammer.backend.amd_loops.graph import Graph, Kind, Node
from memhammer.ir import dtypes, ops
from memhammer.ir.expr import Buffer, const
from memhammer.ir.rewrite import substitute
from memhammer.ir.stmt import Alloc, Effect, If, Let, Stmt, Store

_TIMED = (Kind.READ, Kind.WRITE, Kind.FENCE, Kind.LOOKUP)
_FILLERS = (Kind.FREE, Kind.VECTOR, Kind.EXCHANGE)
_MOST_LDS_SHARE = 0.75  # of the loop's time; accesses that need more are packed closer
_MOST_LOAD_SHARE = 0.5  # likewise, so that the last load has time to arrive
_KEEP_ORDER = Effect(ops.call(KEEP_ORDER, "void"))


class Order:
    def __init__(self, graph: Graph, lead: int) -> None:
        """`lead` is the time from an LDS read to its product."""
        self.graph, self.lead, self.timing = graph, lead, graph.around.timing
        self.numbers = {node: number for number, node in enumerate(graph.nodes)}
        self.products = _product_order(graph.nodes)
        starts = [0, *itertools.accumulate(product.cycles for product in self.products)]
        self.length = starts.pop()
        self.due: dict[Node, float] = dict(zip(self.products, starts, strict=True))
        self.spans: dict[int, tuple[float, float]] = {}  # of each iteration's products
        for product, start in zip(self.products, starts, strict=True):
            first = self.spans.get(product.iteration, (start, 0))[0]
            self.spans[product.iteration] = first, start + product.cycles
        self.carried: dict[Node, float] = {}  # reads for the next iteration, and when each is due
        self._find_due_times()
        self.placed: dict[Node, None] = {}

    def _latency(self, node: Node, user: Node) -> float:
        if node.kind is Kind.READ and user.kind is not Kind.FENCE:
            return self.lead
        if node.kind in (Kind.READ, Kind.WRITE, Kind.LOOKUP) and user.kind is Kind.FENCE:
            return self.lead / 2
        return node.cycles if node.kind in _FILLERS else 0

    def _latest(self, node: Node) -> float:
        """Vector work stays in its own iteration, or its operands would pile up in registers."""
        first, last = self.spans[node.iteration]
        if node.kind is Kind.LOOKUP and all(user.kind is not Kind.FENCE for user in node.users):
            return first  # a load may be waiting for it
        return last if node.kind in _FILLERS else self.length

    def _lds_cycles(self, node: Node) -> float:
        """While a wave of each SIMD makes this access."""
        rate = self.timing.lds_read_rate if node.kind is Kind.READ else self.timing.lds_write_rate
        return SIMDS * self.graph.around.arch.wave * node.size / rate if node.place else 0

    def _find_due_times(self) -> None:
        nodes = [node for node in self.graph.nodes if node.kind is not Kind.MATRIX]
        squeeze = min(_MOST_LDS_SHARE * self.length / max(sum(map(self._lds_cycles, nodes)), 1), 1)
        waiting = {node: len(node.users) for node in nodes}
        ends = [*self.products, *(node for node in nodes if not node.users)]
        fixed = {product: self.due[product] for product in self.products} | self.carried
        heap = [(-fixed.get(node, self._latest(node)), -self.numbers[node], node) for node in ends]
        heapq.heapify(heap)
        lds_taken = math.inf
        while heap:
            negated, _, node = heapq.heappop(heap)
            self.due[node] = -negated
            if node.place:
                lds_taken = min(-negated, lds_taken - squeeze * self._lds_cycles(node))
                self.due[node] = lds_taken
            for need in (need for need in node.needs if need in waiting):
                waiting[need] -= 1
                if not waiting[need]:
                    due = min(self.due[user] - self._latency(need, user) for user in need.users)
                    heapq.heappush(heap, (-min(due, self._latest(need)), -self.numbers[need], need))

    def carry_first_reads(self, step: int) -> list[Stmt]:
        """Make the reads that are due before the loop's start in the previous iteration.

        Returns those for the first iteration.
        """
        graph, first = self.graph, list[Stmt]()
        early = [n for n in graph.nodes if n.kind is Kind.READ and not n.needs and self.due[n] < 0]
        for node in early:
            (let,) = node.stmts
            assert isinstance(let, Let) and node.place
            element, count = dtypes.split(let.value.dtype)
            holder, zero = Buffer("fragment_ahead", element, (const(count),), "local"), const(0)
            first += [Alloc(holder), Store(holder, (zero,), let.value)]
            ahead = {graph.index: graph.index + step}
            after = graph.conflicts(Kind.READ, substitute(node.place, ahead), node.size)
            store = Store(holder, (zero,), substitute(let.value, ahead))
            read = graph.add(Kind.READ, [store], node.cycles, [node, *after])
            read.place, read.size = node.place, node.size
            self.numbers[read] = len(self.numbers)
            self.carried[read] = self.due[node] + self.length
            node.kind, node.place = Kind.FREE, None
            node.stmts = [dataclasses.replace(let, value=ops.load(holder, [zero], count))]
        self._find_due_times()
        return first

    def statements(self) -> Iterator[Stmt]:
        self._fill_gaps()
        previous, awaited = None, self._shared_waits()
        made: dict[Node, None] = {}  # since the last branch
        for node in self.placed:
            if node.kind not in (Kind.FREE, Kind.ARRIVING):
                if previous and not (node.kind in _FILLERS and previous in _FILLERS):
                    yield _KEEP_ORDER
                previous = node.kind
            if node in awaited:
                yield from (*_computed(awaited[node]), _KEEP_ORDER)
            if isinstance(node.stmts[-1], If):  # or LLVM would sink these past the branch
                for done in made:
                    yield from _computed(done) if {*made, node}.isdisjoint(done.users) else ()
                made.clear()
            if node.kind is Kind.VECTOR:
                made[node] = None
            yield from node.stmts
        yield _KEEP_ORDER

    def _shared_waits(self) -> dict[Node, Node]:
        """A wait takes a turn to issue too, so one covers the reads of the next product as well."""
        places = {node: place for place, node in enumerate(self.placed)}
        found: dict[Node, Node] = {}
        arrived = -1  # reads finish in order

        def last_read(product: Node) -> Node | None:
            reads = (need for need in product.needs if need.kind is Kind.READ)
            return max(reads, key=places.__getitem__, default=None)

        for product, following in itertools.pairwise(self.products if self.timing.overlaps else ()):
            own, ahead = last_read(product), last_read(following)
            if own and places[own] > arrived:
                arrived = places[own]
                in_time = ahead and self.due[ahead] + self.lead * 3 / 4 <= self.due[product]
                if ahead and in_time and arrived < places[ahead] < places[product]:
                    found[product], arrived = ahead, places[ahead]
        return found

    def _by_urgency(self, nodes: list[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: (self.due[node], self.numbers[node]))

    def _place(self, last: Node) -> None:
        """With all that it still needs."""
        missing = {last: None} if last not in self.placed else {}
        stack = list(missing)
        while stack:
            for need in stack.pop().needs:
                if need not in self.placed and need not in missing:
                    missing[need] = None
                    stack.append(need)
        todo = self._by_urgency(list(missing))
        while todo:
            node = next(n for n in todo if all(need in self.placed for need in n.needs))
            todo.remove(node)
            self.placed[node] = None

    def _release_times(self) -> dict[Node, float]:
        """From when each instruction would not have to wait."""
        released: dict[Node, float] = {}

        def finished(node: Node) -> float:
            if node.kind is Kind.MATRIX:
                return self.due[node] + 3 * node.cycles
            if node.kind in (Kind.LOAD, Kind.ARRIVING):
                return math.inf
            if node.kind in _TIMED:
                return max(self.due[node], released[node]) + self.lead * (node.kind is Kind.READ)
            return released[node] + self.timing.lds_latency * (node.kind is Kind.EXCHANGE)

        def issued(node: Node) -> float:
            if node.kind is Kind.MATRIX:
                return self.due[node] + node.cycles
            return released[node] if node.kind is Kind.LOAD else min(finished(node), self.due[node])

        for node in self.graph.nodes:
            if node.kind in _FILLERS:
                released[node] = max([self.spans[node.iteration][0], *map(finished, node.needs)])
            else:  # never ahead of a product that it needs
                released[node] = max(map(issued, node.needs), default=0)
        return released

    def _fill_gaps(self) -> None:
        nodes = self.graph.nodes
        behind = self._last_products()
        released = self._release_times()
        timed = self._by_urgency([node for node in nodes if node.kind in _TIMED])
        fillers = self._by_urgency([node for node in nodes if node.kind in _FILLERS])
        loads = sorted((node for node in nodes if node.kind is Kind.LOAD), key=released.__getitem__)
        # A burst of loads would fill the queue, and stop the wave.
        per_byte = SIMDS * self.graph.around.arch.wave / self.timing.load_rate
        total = max(sum(load.size for load in loads), 1)
        per_byte = min(per_byte, _MOST_LOAD_SHARE * self.length / total)
        next_load = 0.0
        for number, product in enumerate(self.products):
            now = self.due[product]
            fillers = [node for node in fillers if node not in self.placed]
            ready = [node for node in fillers if released[node] <= now and behind[node] < number]
            works = itertools.accumulate(node.cycles for node in ready)
            gaps = (max((self.due[node] - now) / product.cycles, 0) + 1 for node in ready)
            quota = max((work / count for work, count in zip(works, gaps, strict=True)), default=0)
            for node in ready if number else ():
                if quota < node.cycles / 2:
                    break
                self._place(node)
                quota = 0 if node.kind is Kind.EXCHANGE else quota - node.cycles
            # The other wave of the SIMD can start its product while this one issues these.
            for node in timed:
                if self.due[node] <= now and behind[node] < number:
                    self._place(node)
            while loads and max(released[loads[0]], next_load) <= now and behind[loads[0]] < number:
                next_load = max(released[loads[0]], next_load) + per_byte * loads[0].size
                self._place(loads.pop(0))
            self._place(product)
        for node in self._by_urgency(nodes):
            self._place(node)

    def _last_products(self) -> dict[Node, int]:
        """The number of the last product that each instruction must follow, or -1."""
        numbers = {product: number for number, product in enumerate(self.products)}
        behind: dict[Node, int] = {}
        for node in self.graph.nodes:
            behind[node] = max((numbers.get(n, behind[n]) for n in node.needs), default=-1)
        return behind


def _computed(node: Node) -> list[Stmt]:
    lets = (stmt for stmt in node.stmts if isinstance(stmt, Let))
    return [Effect(ops.call(COMPUTED, "void", let.var)) for let in lets]


def _product_order(nodes: list[Node]) -> list[Node]:
    """Finish one part of a result before the next is begun, if vector work is waiting for it.

    Products that share a fragment from LDS stay together, since it would wait in registers.
    """
    rank = _ranks(nodes)
    products = sorted((node for node in nodes if node.kind is Kind.MATRIX), key=rank.__getitem__)
    leader = {product: product for product in products}
    numbers = {product: number for number, product in enumerate(products)}

    def first_of(product: Node) -> Node:
        while leader[product] is not product:
            product = leader[product]
        return product

    for node in nodes:
        if node.kind in (Kind.MATRIX, Kind.READ):
            together = {first_of(n) for n in (node, *node.users) if n in leader}
            leader |= dict.fromkeys(together, min(together, key=numbers.__getitem__, default=node))
    free = (product for product in products if rank[product] % 2 == 0)
    feeds_vectors = {first_of(p) for p in free if any(u.kind in _FILLERS for u in p.users)}
    order: list[Node] = []
    for feeds, run in itertools.groupby(products, lambda p: first_of(p) in feeds_vectors):
        some = list(run)
        grouped = sorted(some, key=lambda product: numbers[first_of(product)])
        order += grouped if feeds and _keeps_dependences(grouped, nodes) else some
    return order


def runs_ahead(graph: Graph) -> bool:
    """Whether products overtake others, and so need registers that those still use."""
    ranks = [rank for node, rank in _ranks(graph.nodes).items() if node.kind is Kind.MATRIX]
    return ranks != sorted(ranks)


def _ranks(nodes: list[Node]) -> dict[Node, int]:
    """Between two fences, what waits for no vector work goes first, and has an even rank."""
    rank: dict[Node, int] = {}
    fences = 0
    for node in nodes:
        fences += node.kind is Kind.FENCE
        own = 2 * (fences + node.iteration) + (node.kind in (Kind.VECTOR, Kind.EXCHANGE))
        rank[node] = max([own, *(rank[need] for need in node.needs)])
    return rank


def _keeps_dependences(products: list[Node], nodes: list[Node]) -> bool:
    numbers = {product: number for number, product in enumerate(products)}
    behind: dict[Node, int] = {}
    for node in nodes:
        behind[node] = max((max(numbers.get(n, -1), behind[n]) for n in node.needs), default=-1)
    return all(behind[product] < number for product, number in numbers.items())
