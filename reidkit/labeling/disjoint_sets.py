"""Union-find in which some sets must stay apart."""

from collections.abc import Iterable


class DisjointSets:
    """Sets of the nodes 0, 1, ... No set holds two `named` nodes, or two that were separated."""

    def __init__(self, named: Iterable[bool]) -> None:
        self.named = list(named)
        """For a root, whether its set holds a named node."""
        self._parents = list(range(len(self.named)))
        self._rivals: list[set[int]] = [set() for _ in self.named]

    def root(self, node: int) -> int:
        while self._parents[node] != node:
            self._parents[node] = self._parents[self._parents[node]]
            node = self._parents[node]
        return node

    def separate(self, one: int, other: int) -> bool:
        """Keep two nodes' sets apart from now on. Return False if they are one already."""
        one, other = self.root(one), self.root(other)
        if one != other:
            self._rivals[one].add(other)
            self._rivals[other].add(one)
        return one != other

    def unite(self, *nodes: int) -> bool:
        """Make one set of all the nodes' sets, or change nothing and return False if that is forbidden."""
        roots = set(map(self.root, nodes))
        # Rivalry is mutual, so the longest list of rivals is neither read nor copied.
        kept, *others = sorted(roots, key=lambda root: (-len(self._rivals[root]), root))
        rivals = (self.root(rival) for root in others for rival in self._rivals[root])
        if sum(self.named[root] for root in roots) > 1 or not roots.isdisjoint(rivals):
            return False
        for root in others:
            self._parents[root] = kept
            self.named[kept] |= self.named[root]
            self._rivals[kept] |= self._rivals[root]
            self._rivals[root].clear()
        return True
