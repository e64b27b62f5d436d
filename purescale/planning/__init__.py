"""Learning what a job would take without running it."""

from purescale.planning.cluster import Cluster
from purescale.planning.dry_run import dry_run
from purescale.planning.plan import Plan, plan
from purescale.planning.report import Report

__all__ = ["Cluster", "Plan", "Report", "dry_run", "plan"]
