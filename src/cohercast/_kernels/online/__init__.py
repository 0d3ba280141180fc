"""The reconciliation tick: stage.pxd explains how its parts fit."""
