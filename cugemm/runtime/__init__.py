"""Lowering to a plan, and the back ends that run one."""
