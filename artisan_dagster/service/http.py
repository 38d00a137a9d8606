"""The HTTP API of the service, and the static files of the Operators screen."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.responses import Response

from artisan_dagster.core.errors import ArtisanError
from artisan_dagster.core.operator_error import OperatorError
from artisan_dagster.rows.api.params_schema import SUBSET
from artisan_dagster.service import messages as m
from artisan_dagster.service.access import AccessKeys, AccessMiddleware, build_error_response
from artisan_dagster.service.error_codes import to_operator_error
from artisan_dagster.service.operators import OperatorService

_SCREEN_DIRECTORY = Path(__file__).with_name("screen")
_ROUTING_ERROR_CODES = {404: "not_found", 405: "method_not_allowed"}


def _require_person_role(request: Request) -> None:
    if request.scope["role"] != "person":
        raise OperatorError(
            "agent_forbidden",
            "The agent's token has read-only access to the allowlist. A person can change it on "
            "the screen that `artisan serve` links to, or with `artisan operators allow`.",
        )


def _build_router(service: OperatorService) -> APIRouter:
    error_response = {"model": m.Problem, "description": "An error with a code"}
    api = APIRouter(
        prefix="/api/v1",
        # Declares the scheme in OpenAPI only. `AccessMiddleware` checks the token.
        dependencies=[Depends(HTTPBearer(auto_error=False))],
        responses={"4XX": error_response, 503: error_response},
    )

    @api.get("/session")
    def get_session(request: Request) -> m.Session:
        """Return the caller's role, the readable directories and the limits."""
        return service.get_session(request.scope["role"])

    @api.get("/operators/schema-subset")
    def get_schema_subset() -> dict[str, Any]:
        """Return the subset of JSON Schema that a manifest's `params_schema` may use."""
        return SUBSET

    @api.post("/operators/allowlist", name="allow", dependencies=[Depends(_require_person_role)])
    def allow_plugin(change: m.AllowlistChange) -> m.Allowlist:
        """Allow an installed entry point. Requires the person's key."""
        return service.update_allowlist("allow", change)

    @api.post(
        "/operators/allowlist/revoke", name="revoke", dependencies=[Depends(_require_person_role)]
    )
    def revoke_plugin(change: m.AllowlistChange) -> m.Allowlist:
        """Stop an entry point's operators from running. Requires the person's key."""
        return service.update_allowlist("revoke", change)

    api.get("/inputs")(service.list_inputs)
    api.get("/operators")(service.list_operators)
    api.get("/operators/allowlist")(service.get_allowlist)
    api.post("/operators/upgrade-plan")(service.plan_recipe_upgrade)
    api.post("/operators/validate-recipe")(service.validate_recipe)
    api.get("/operators/previews/{preview_id}")(service.get_preview)
    api.post("/operators/previews/{preview_id}/cancel")(service.cancel_preview)
    api.get("/operators/{name}")(service.list_versions)
    api.get("/operators/{name}/{version}")(service.get_operator)
    api.post("/operators/{name}/{version}/validate")(service.validate_params)
    api.post("/operators/{name}/{version}/preview", name="preview")(service.start_preview)
    api.post("/operators/{name}/{version}/statistics", name="statistics")(service.start_statistics)
    return api


def _handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return build_error_response(to_operator_error(error))
    code = _ROUTING_ERROR_CODES.get(error.status_code, "request_invalid")
    response = build_error_response(OperatorError(code, f"{error.detail}."), error.status_code)
    response.headers.update(error.headers or {})
    return response


def create_app(service: OperatorService, credentials: AccessKeys) -> AccessMiddleware:
    """Return the ASGI application. A route's name is its OpenAPI `operationId`."""
    app = FastAPI(
        title="artisan-dagster operators",
        version=version("artisan-dagster"),
        docs_url=None,  # These pages load their scripts from the network.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.include_router(_build_router(service))
    app.router.default = StaticFiles(directory=_SCREEN_DIRECTORY, html=True)
    for error_type in (ArtisanError, OSError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_type, _handle_error)
    return AccessMiddleware(app, credentials)
