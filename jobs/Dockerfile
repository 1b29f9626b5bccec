# From the checkout: docker build --file jobs/Dockerfile --tag REGISTRY/roboshard:TAG .
FROM rayproject/ray:2.61.0-py311
COPY --chown=ray . /home/ray/roboshard
RUN pip install --no-cache-dir --constraint /home/ray/roboshard/constraints.txt '/home/ray/roboshard[pipeline]'
