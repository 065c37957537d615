"""Everything that steers or ends a reply: forced tokens, stops, grammars, reasoning budgets."""

from moe_engine.steering.sequence import Constraint, Steering, SteeringFactory

__all__ = ["Constraint", "Steering", "SteeringFactory"]
