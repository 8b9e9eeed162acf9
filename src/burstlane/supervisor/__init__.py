"""The supervisors run on nodes: one holds a rented node's lease, and one runs each member.

A member is one node's part of an attempt. Its supervisor starts anew for each attempt, so this
package imports little.
"""
