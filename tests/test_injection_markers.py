"""Other frameworks' injection markers fail at construction, instead of becoming arguments."""

import dataclasses
from typing import Annotated, NamedTuple, NewType, TypedDict

import fastapi
import pytest
from fastapi import Depends, Header
from mcp.server.mcpserver import Context as SdkContext
from mcp.server.mcpserver import Resolve
from pydantic import BaseModel, Field

from gatepost import Context, Identity, Server, prompt, provider, resource, tool
from gatepost.auth.clerk import ClerkIdentity
from tests.handler_support import call_definition, create_echo_tool
from tests.support import get_text


def get_tenant():
    return "acme"


tenant = provider(get_tenant)
type Tenant = Annotated[str, Depends(get_tenant)]
type Optional[T] = T | None


class AnnotatedField(BaseModel):
    tenant_id: Tenant


class HeaderField(BaseModel):
    tenant_id: Annotated[str, Header()]


class QuotedHeaderField(BaseModel):
    tenant_id: "Annotated[str, Header()]"  # noqa: UP037


class DefaultHeaderField(BaseModel):
    tenant_id: str = Header()


class InheritedField(HeaderField):
    parent: InheritedField | None = None


class DefaultField(BaseModel):
    tenant_id: str = Depends(get_tenant)


class Box[T](BaseModel):
    item: T


@dataclasses.dataclass
class DataclassField:
    tenant_id: str = Depends(get_tenant)


class TypedDictField(TypedDict):
    tenant_id: Tenant


class NamedTupleField(NamedTuple):
    caller: Identity


@pytest.mark.parametrize(
    ("annotation", "marker", "replacement"),
    [
        *(
            (annotation, "Depends", "@provider")
            for annotation in (
                *(Annotated[str, Depends(get_tenant)], Annotated[str, Depends], "Annotated[str, Depends(get_tenant)]"),
                *(Tenant, Tenant | None, Optional[Tenant], dict[str, list[Tenant]], NewType("TenantId", Tenant)),
                *(AnnotatedField, DefaultField, Box[Tenant], list[DataclassField], TypedDictField),
                Annotated[Context, Depends()],
            )
        ),
        *(
            (annotation, "Header", "use_auth")
            for annotation in (Annotated[str, Header()], QuotedHeaderField, DefaultHeaderField, InheritedField)
        ),
        (Annotated[str, fastapi.Security(get_tenant)], "Security", "scopes="),
        (Annotated[str, fastapi.Cookie()], "Cookie", "use_auth"),
        (fastapi.Request, "Request", "ctx.request"),
        (fastapi.Response, "Response", "return the result"),
        (fastapi.BackgroundTasks, "BackgroundTasks", "@lifespan"),
        (SdkContext, "Context", "gatepost.Context"),
        (SdkContext[None, None] | None, "Context", "gatepost.Context"),
        (Annotated[str, Resolve(get_tenant)], "Resolve", "@provider"),
        (Annotated[str, tenant], "Provider", r"use\(ctx\)"),
        (Identity, "Identity", "use_auth"),
        (NamedTupleField, "Identity", "use_auth"),
        (ClerkIdentity | None, "ClerkIdentity", "clerk.use_auth"),
        (list[Context], "Context", "as a parameter of the handler"),
    ],
)
def test_marker_in_annotation_is_rejected(annotation, marker, replacement):
    def work(value): ...

    work.__annotations__["value"] = annotation
    with pytest.raises(TypeError, match=f"'work' cannot be served: parameter 'value' uses .*{marker}.*{replacement}"):
        Server("s", tools=[tool(work)])


@pytest.mark.parametrize(("decorator", "keyword"), [(tool, "tools"), (resource, "resources"), (prompt, "prompts")])
@pytest.mark.parametrize("default", [Depends(get_tenant), Header(), Field(Depends(get_tenant)), tenant, tenant.use])
def test_marker_as_default_is_rejected(default, decorator, keyword):
    def work(tenant_id: str = default): ...

    with pytest.raises(TypeError, match="parameter 'tenant_id' uses"):
        Server("s", **{keyword: [decorator(work)]})


async def test_client_supplied_fields_and_unrelated_names_are_accepted():
    class Request(BaseModel):
        limit: Annotated[int, fastapi.Query(le=5)]

    assert get_text(await call_definition(create_echo_tool(Request), value={"limit": 1})) == "Request(limit=1)"
