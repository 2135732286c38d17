"""Three servers on PostgreSQL under a mixed load, with kills, outages and deploys.

`app.py` is the program that the servers run, and `cluster.py` starts and disturbs them.
`clients.py` plays the users and the operator. `ledger.py` stands for the outside world, and
`audit.py` compares what it saw with what the store says.
"""
