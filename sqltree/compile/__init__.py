"""Compilation of a trained model to SQL expressions and scoring queries. Nothing here executes SQL.

Start with `scoring_plan`, which every scoring interface uses. It builds on `case_expression` for trees and rule
sets, and on `ensemble` and `scores` for ensembles. `predicates` defines what a split means in SQL.
"""
