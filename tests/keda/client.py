"""A client that asks as KEDA does, on stubs that protoc generates."""

from contextlib import contextmanager
from math import ceil

import grpc
import pytest


class Keda:
    def __init__(self, stubs, channel, token):
        self.messages, services = stubs
        self.channel, self.stub = channel, services.ExternalScalerStub(channel)
        self.metadata = {"scalerAddress": "reknit:7317", "tokenFromEnv": token, "service": "shop", "targetValue": "2"}

    def ref(self, **metadata):
        chosen = {key: value for key, value in (self.metadata | metadata).items() if value is not None}
        return self.messages.ScaledObjectRef(name="workers", namespace="shop", scalerMetadata=chosen)

    def spec(self, **metadata):
        (spec,) = self.stub.GetMetricSpec(self.ref(**metadata), timeout=60).metricSpecs
        return spec

    def value(self, **metadata):
        request = self.messages.GetMetricsRequest(scaledObjectRef=self.ref(**metadata), metricName="any")
        (found,) = self.stub.GetMetrics(request, timeout=60).metricValues
        assert found.metricValue == ceil(found.metricValueFloat)
        return found.metricValueFloat

    def active(self, **metadata):
        return self.stub.IsActive(self.ref(**metadata), timeout=60).result

    def refusal(self, **metadata):
        """Neither call may answer: a figure would move the workers, and "inactive" would remove them all."""
        errors = []
        for call in (self.value, self.active):
            with pytest.raises(grpc.RpcError) as caught:
                call(**metadata)
            errors.append(f"{caught.value.code().name}: {caught.value.details()}")
        assert errors[0] == errors[1]
        return errors[0]

    def answer(self, **metadata):
        """The figure, or the name of the status."""
        try:
            return self.value(**metadata)
        except grpc.RpcError as error:
            return error.code().name


@contextmanager
def connected(stubs, address, token):
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        yield Keda(stubs, channel, token)
