"""A run's plan and budget hold in real hosts, and bind nobody else."""

import asyncio
import contextlib
import copy
import gc
import multiprocessing
import queue
import sys
import threading
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import anyio
import celery
import django.conf
import django.http
import django.test
import django.urls
import fastapi
import flask
import gevent.pool
import gevent.threadpool
import langgraph.func
import pytest
import sse_starlette
import uvloop
from fastapi.responses import StreamingResponse
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.testclient import TestClient

import reknit
from reknit import integrations
from reknit.guard import state
from reknit.integrations.steps import Invocation
from reknit.protocol import names
from reknit.rewind.fork import thread_patches

PLAN = reknit.Plan("Book one flight", [reknit.Step("book", times=None, require="args.price <= 400")])
LIMITS = {"plan": {"plan": PLAN}, "budget": {"budget": reknit.Budget(steps=1)}}
booked = []
urlpatterns = []


@reknit.tool
def book(price):
    booked.append(price)


def attempt(price=300):
    try:
        book(price)
    except reknit.ReknitError as error:
        return str(error)
    return "booked"


def work():
    """Either limit admits the first call, and refuses the second."""
    return attempt(300) + attempt(1200)


@pytest.fixture(autouse=True)
def spans(monkeypatch):
    booked.clear()
    guard = state.GuardState(state.Settings())
    emitted = []
    guard.emit = emitted.append
    monkeypatch.setattr(state, "guard", guard)
    integrations.install(guard)
    return emitted


@pytest.fixture(params=LIMITS)
def limited(request):
    return lambda: reknit.run("trip", **LIMITS[request.param])


def body():
    yield "looking"
    yield work()


async def async_body():
    yield "looking"
    yield await anyio.to_thread.run_sync(work)


def views(limited, respond):
    def generator_opens_run():
        with limited():
            yield from body()

    def block():
        with limited():
            return respond(body())

    return {
        "plain": limited()(lambda: respond([work()])),
        "generator opens the run": lambda: respond(generator_opens_run()),
        "decorated generator": lambda: respond(limited()(body)()),
        "decorated handler": limited()(lambda: respond(body())),
        "block in the handler": block,
    }


def async_views(limited, respond):
    async def generator_opens_run():
        async with limited():
            async for item in async_body():
                yield item

    async def opens():
        return respond(generator_opens_run())

    @limited()
    async def decorated():
        return respond(async_body())

    return {"async generator opens the run": opens, "async decorated handler": decorated}


def in_fastapi(view):
    app = fastapi.FastAPI()
    app.get("/")(view)
    TestClient(app).get("/")


def in_starlette(view):
    async def endpoint(request):
        return await view() if asyncio.iscoroutinefunction(view) else view()

    TestClient(Starlette(routes=[Route("/", endpoint)])).get("/")


def in_flask(view):
    app = flask.Flask("travel")
    app.testing = True
    app.add_url_rule("/", "view", view)
    app.test_client().get("/").get_data()


def in_django(view):
    if not django.conf.settings.configured:
        django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None)
        django.setup()
    django.urls.clear_url_caches()
    if not asyncio.iscoroutinefunction(view):
        urlpatterns[:] = [django.urls.path("", lambda request: view())]
        return list(django.test.Client().get("/"))

    async def endpoint(request):
        return await view()

    async def fetch():
        return [part async for part in await django.test.AsyncClient().get("/")]

    urlpatterns[:] = [django.urls.path("", endpoint)]
    return asyncio.run(fetch())


HOSTS = {
    "FastAPI": (in_fastapi, StreamingResponse),
    "Starlette": (in_starlette, StreamingResponse),
    "sse-starlette": (in_starlette, lambda items: sse_starlette.EventSourceResponse(_iterator(items))),
    "Django": (in_django, django.http.StreamingHttpResponse),
    "Flask": (in_flask, flask.Response),
}
WEB = [(host, form) for host in HOSTS for form in views(lambda: reknit.run("a"), None)]
WEB += [(host, form) for host in HOSTS if host != "Flask" for form in async_views(lambda: reknit.run("a"), None)]


def _iterator(items):
    return iter(items) if isinstance(items, list) else items


def assert_held(spans):
    [run] = [span for span in spans if span.attributes.get(names.KIND) == names.RUN]
    calls = [span for span in spans if span.attributes.get(names.KIND) == names.TOOL_CALL]
    assert booked == [300]
    assert [(call.attributes[names.RUN_ID], call.trace_id) for call in calls] == [(run.id, run.trace_id)] * 2
    assert run.attributes[names.RUN_TOOL_CALLS] == 2
    assert run.error is not None
    assert attempt(1200) == "booked"


@pytest.mark.parametrize(("host", "form"), WEB)
def test_a_limit_holds_in_a_web_framework(spans, limited, host, form):
    serve, respond = HOSTS[host]
    with pytest.RaisesGroup(reknit.ReknitError, allow_unwrapped=True, flatten_subgroups=True):
        serve((views(limited, respond) | async_views(limited, respond))[form])
    assert_held(spans)


@pytest.mark.parametrize("result", [body, lambda: (body(), 200), lambda: flask.stream_with_context(body())])
def test_a_flask_view_may_return_the_generator_itself(spans, limited, result):
    with pytest.raises(reknit.ReknitError):
        in_flask(limited()(result))
    assert_held(spans)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_fastapi_dependency_may_open_the_run(spans, limited, kind):
    def plain():
        with limited():
            yield

    async def waits():
        async with limited():
            yield

    app = fastapi.FastAPI(dependencies=[fastapi.Depends(plain if kind == "plain" else waits)])
    app.get("/")(work)
    with pytest.raises(reknit.ReknitError):
        TestClient(app).get("/")
    assert_held(spans)


def test_a_background_task_stays_under_its_runs_limits(limited):
    @limited()
    def view(tasks: fastapi.BackgroundTasks):
        tasks.add_task(work)

    in_fastapi(view)
    assert booked == [300]


def test_a_job_or_a_thread_is_bound_however_late(limited):
    go = threading.Event()

    def later():
        go.wait()
        with contextlib.suppress(reknit.ReknitError), Invocation("agent"):
            work()

    for start in (ThreadPoolExecutor(1).submit, start_thread):
        booked.clear()
        go.clear()
        with limited():
            job = start(later)
        state.guard.clock = (state.guard.clock() + 61).__float__
        go.set()
        job.join() if start is start_thread else job.exception()
        assert booked == [300]
    assert "long after its run 'trip' ended" in " ".join(state.guard.warnings)


@pytest.mark.parametrize("form", ["generator", "by name", "async generator", "coroutine", "async with", "graph"])
def test_what_a_block_returns_stays_under_its_limits(limited, form):
    async def waits():
        work()

    async def drain(items):
        return [item async for item in items]

    def returns(make):
        with limited():
            return make()

    def by_name():
        with limited():
            items = body()
        return items  # noqa: RET504

    async def returns_later():
        async with limited():
            return body()

    with contextlib.suppress(reknit.ReknitError):
        if form == "async generator":
            asyncio.run(drain(returns(async_body)))
        elif form == "coroutine":
            asyncio.run(returns(waits))
        elif form == "graph":
            graph = langgraph.func.entrypoint()(lambda _: work())
            list(returns(lambda: graph.stream(1)))
        else:
            items = {"by name": by_name, "async with": lambda: asyncio.run(returns_later())}.get(
                form, lambda: returns(body)
            )()
            in_thread(lambda: next(items))
            next(items)
    assert booked == [300]
    assert (attempt(1200), sys.getprofile()) == ("booked", None)


def start_thread(function):
    (thread := threading.Thread(target=function)).start()
    return thread


def test_a_response_that_nobody_reads_lets_its_run_end(spans):
    with reknit.run("trip", plan=PLAN):
        response = StreamingResponse(body())
    assert spans == []
    del response
    gc.collect()
    assert [(span.name, span.error) for span in spans] == [("trip", None)]


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def in_pool(kind, submit):
    def run(function):
        with contextlib.closing(kind(1)) as pool:
            submit(pool, function)

    return run


async def in_task(function):
    async def call():
        function()

    await asyncio.create_task(call())


WORKERS = {
    "thread": in_thread,
    "executor": lambda function: ThreadPoolExecutor(1).submit(function).result(),
    "ThreadPool.apply": in_pool(ThreadPool, lambda pool, function: pool.apply(function)),
    "ThreadPool.imap": in_pool(ThreadPool, lambda pool, function: list(pool.imap(lambda _: function(), [1]))),
    "gevent.spawn": lambda function: gevent.spawn(function).get(),
    "gevent's pool": lambda function: gevent.pool.Pool(2).map(lambda _: function(), [1]),
    "gevent's threads": lambda function: gevent.threadpool.ThreadPool(1).apply(function),
    "task": lambda function: asyncio.run(in_task(function)),
    "uvloop": lambda function: uvloop.run(in_task(function)),
    "to_thread": lambda function: asyncio.run(asyncio.to_thread(function)),
}


@pytest.mark.parametrize("worker", WORKERS)
@pytest.mark.parametrize("streams", [False, True])
def test_a_limit_holds_in_the_workers_that_a_run_uses(spans, limited, worker, streams):
    def generate():
        with limited():
            yield
            WORKERS[worker](work)

    with pytest.raises(reknit.ReknitError):
        if streams:
            stream = generate()
            in_thread(lambda: next(stream))
            next(stream)
        else:
            limited()(WORKERS[worker])(work)
    assert_held(spans)


@pytest.mark.parametrize("start", [in_task, asyncio.to_thread, anyio.to_thread.run_sync])
def test_an_async_generator_keeps_its_run_though_each_item_is_read_by_a_new_task(spans, limited, start):
    async def generate():
        async with limited():
            yield
            await start(work)

    async def read():
        stream = generate()
        while True:
            await asyncio.ensure_future(anext(stream))

    with pytest.raises(reknit.ReknitError):
        asyncio.run(read())
    assert_held(spans)


@pytest.mark.parametrize("worker", [*WORKERS, "here"])
@pytest.mark.parametrize("own_run", [False, True])
def test_a_half_read_generator_binds_nobody_else(limited, worker, own_run):
    def generate():
        with limited(), reknit.run("step"):
            yield attempt()
            yield attempt(1200)

    def other_user():
        with reknit.run("other") if own_run else contextlib.nullcontext():
            attempt(900)

    stream = generate()
    next(stream)
    WORKERS.get(worker, lambda function: function())(other_user)
    assert next(stream) != "booked"
    in_thread(stream.close)
    other_user()
    assert booked == [300, 900, 900]


def test_a_half_read_async_generator_keeps_its_own_tasks_and_no_others(limited):
    async def later(go, price):
        await go.wait()
        attempt(price)

    async def generate(go):
        async with limited():
            attempt()
            yield asyncio.create_task(later(go, 1200))

    async def main():
        go = asyncio.Event()
        stream = generate(go)
        own = await anext(stream)
        others = [asyncio.create_task(later(go, 900)) for _ in range(2)]
        go.set()
        await asyncio.gather(own, *others)
        await stream.aclose()

    asyncio.run(main())
    assert booked == [300, 900, 900]


@pytest.fixture
def run_from_a_fixture():
    with reknit.run("test") as run:
        yield run


def test_a_fixture_and_a_context_manager_cover_the_code_after_their_yield(spans, run_from_a_fixture):
    @contextlib.contextmanager
    def step():
        with reknit.run("step"):
            yield

    with step():
        book(300)
    assert (spans[0].attributes[names.RUN_ID], spans[0].attributes[names.AGENT]) == (run_from_a_fixture.id, "step")


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
@pytest.mark.parametrize("first_stays_open", [False, True])
def test_a_worker_that_the_first_run_started_serves_each_job_in_the_jobs_run(limited, first_stays_open, kind):
    jobs = getattr(queue, kind)()
    done = threading.Semaphore(0)

    def serve():
        while price := jobs.get():
            attempt(price)
            done.release()

    def hand_over(*prices):
        for price in prices:
            jobs.put(price)
            assert done.acquire(timeout=30)

    def first():
        with limited():
            threading.Thread(target=serve).start()
            yield hand_over(300)

    stream = first()
    next(stream)
    if not first_stays_open:
        stream.close()
    hand_over(900)
    with reknit.run("free"):
        hand_over(901, 902)
    with pytest.raises(reknit.ReknitError), limited():
        hand_over(301, 1200)
    jobs.put(None)
    stream.close()
    assert booked == [300, 900, 901, 902, 301]


def test_a_worker_leaves_a_run_that_queued_nothing(limited):
    jobs = queue.Queue()
    jobs.put(300)
    with limited():
        worker = start_thread(lambda: [(attempt(jobs.get()), jobs.task_done()) for _ in range(2)])
        jobs.join()
    jobs.put(900)
    worker.join()
    assert booked == [300, 900]


@pytest.mark.parametrize("after_a_fork", [False, True])
def test_a_thread_that_no_run_started_serves_a_limited_runs_jobs_under_its_limits(limited, after_a_fork):
    if after_a_fork:  # which wraps the queue's methods again
        thread_patches.install()
    jobs = queue.Queue()

    def serve():
        for price in iter(jobs.get, None):
            attempt(price)

    worker = start_thread(serve)
    with contextlib.suppress(reknit.ReknitError), limited():
        jobs.put(300)
        jobs.put(1200)
    jobs.put(900)
    jobs.put(None)
    worker.join()
    assert booked == [300, 900]


def test_a_handler_that_reads_a_runs_results_is_not_bound(limited):
    results = queue.Queue()
    with limited():
        results.put(attempt())

    def handle():
        results.get()
        attempt(900)

    in_thread(lambda: handle())
    assert booked == [300, 900]


def test_a_task_that_no_run_started_serves_a_limited_runs_jobs_under_its_limits(limited):
    async def serve(jobs):
        while price := await jobs.get():
            attempt(price)

    async def main():
        jobs = asyncio.Queue()
        worker = asyncio.create_task(serve(jobs))
        async with limited():
            await jobs.put(300)
            await jobs.put(1200)
        await jobs.put(900)
        await jobs.put(None)
        await worker

    asyncio.run(main())
    assert booked == [300, 900]


@pytest.mark.parametrize("reader", ["main task", "stream"])
def test_a_coroutine_that_reads_a_runs_results_is_not_bound(limited, reader):
    async def produce(results):
        async with limited():
            await results.put(attempt())

    async def read():
        results = asyncio.Queue()
        producer = asyncio.create_task(produce(results))
        await results.get()
        await producer
        attempt(900)

    async def handle():
        await read()

    async def serve():
        await asyncio.create_task(handle())

    asyncio.run(read() if reader == "main task" else serve())
    assert booked == [300, 900]


WRAPPINGS = {
    "dict": (lambda stream: {"stream": stream}, lambda held: held["stream"]),
    "tuple": (lambda stream: (200, stream), lambda held: held[1]),
    "object": (lambda stream: types.SimpleNamespace(stream=stream), lambda held: held.stream),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("decorated", [False, True])
def test_a_generator_that_a_run_returns_inside_another_object_keeps_its_limits(limited, wrapping, decorated):
    wrap, unwrap = WRAPPINGS[wrapping]

    def block():
        with limited():
            return wrap(body())

    held = limited()(lambda: wrap(body()))() if decorated else block()
    list(unwrap(held))
    attempt(900)
    assert booked == [300, 900]


def test_a_generator_that_was_under_way_before_a_run_is_not_bound_by_being_returned(limited):
    stream = body()
    next(stream)
    list(limited()(lambda: {"stream": stream})()["stream"])
    assert booked == [300, 1200]


def test_a_simple_queue_is_still_one():
    assert isinstance(ThreadPoolExecutor(1)._work_queue, queue.SimpleQueue)
    with pytest.raises(queue.Empty):
        queue.SimpleQueue[int]().get_nowait()


def test_a_queue_that_a_run_has_used_can_be_copied(limited):
    jobs = asyncio.Queue()
    with limited():
        jobs.put_nowait(1)
    assert copy.deepcopy(jobs).get_nowait() == 1


def test_so_does_a_task(limited):
    async def serve(jobs):
        while True:
            attempt(await jobs.get())
            jobs.task_done()

    async def main():
        jobs = asyncio.Queue()
        async with limited():
            worker = asyncio.create_task(serve(jobs))
            await jobs.put(300)
            await jobs.join()
        await jobs.put(900)
        await jobs.join()
        worker.cancel()

    asyncio.run(main())
    assert booked == [300, 900]


def test_a_thread_does_not_leave_its_run_by_borrowing_from_a_queue(spans, limited):
    connections = queue.Queue()
    with reknit.run("other"):
        connections.put("connection")
        connections.put(connections.get())
    spans.clear()
    with pytest.raises(reknit.ReknitError), limited():
        in_thread(lambda: (connections.put(connections.get()), connections.get(), work()))
    assert_held(spans)


def in_own_run():
    with reknit.run("job"):
        return attempt()


def put_attempt(results):
    results.put(attempt())


@pytest.fixture(params=["executor", "Pool", "Celery"])
def elsewhere(request):
    fork = multiprocessing.get_context("fork")
    if request.param == "executor":
        with ProcessPoolExecutor(1, fork) as pool:
            yield lambda function: pool.submit(function).result(30)
    elif request.param == "Pool":
        with fork.Pool(1) as pool:
            yield pool.apply
    else:
        app = celery.Celery(broker="memory://localhost", backend="cache+memory://", set_as_current=False)
        app.conf.update(broker_transport_options={"polling_interval": 0.01}, worker_hijack_root_logger=False)
        tasks = {function: app.task(function, shared=False, lazy=False) for function in (attempt, in_own_run)}
        worker = app.WorkController(pool_cls="solo", without_heartbeat=True, without_mingle=True, without_gossip=True)
        threading.Thread(target=lambda: (app.set_current(), worker.start()), daemon=True).start()
        yield lambda function: tasks[function].delay().get(30, interval=0.01, disable_sync_subtasks=False)
        worker.stop()


def test_a_call_that_lost_its_run_to_another_process_is_refused_and_no_other(elsewhere):
    for limit, options in LIMITS.items():
        with reknit.run("trip", **options):
            assert f"another process, where its {limit} cannot hold; use a thread" in elsewhere(attempt)
            assert elsewhere(in_own_run) == "booked"
    with reknit.run("no limits"):
        assert elsewhere(attempt) == "booked"
    assert elsewhere(attempt) == "booked"


def test_so_is_one_in_a_child_process():
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    with reknit.run("trip", plan=PLAN):
        child = fork.Process(target=put_attempt, args=(results,))
        child.start()
        child.join()
    assert "another process" in results.get()


@pytest.mark.parametrize("way", ["pipe", "manager"])
def test_a_child_that_a_run_started_serves_the_jobs_that_others_send(way):
    fork = multiprocessing.get_context("fork")
    results = fork.SimpleQueue()
    with fork.Manager() as manager:
        settings = manager.dict(price=300)
        jobs = manager.Queue()
        near, far = fork.Pipe()
        send, receive = (near.send, far.recv) if way == "pipe" else (jobs.put, jobs.get)
        with reknit.run("trip", plan=PLAN):
            child = fork.Process(target=lambda: results.put([attempt(settings.get("price")), attempt(receive())]))
            child.start()
        send(900)
        child.join()
    own, others = results.get()
    assert ("another process" in own, others) == (True, "booked")


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue", "JoinableQueue"])
def test_a_child_refuses_a_limited_runs_job_from_a_queue_and_no_other(kind):
    fork = multiprocessing.get_context("fork")
    jobs = getattr(fork, kind)()
    results = fork.SimpleQueue()

    def serve():
        answers = [attempt(price) for price in iter(jobs.get, None)]
        with reknit.run("report", plan=PLAN):
            results.put(answers)

    child = fork.Process(target=serve, daemon=True)
    child.start()
    with reknit.run("trip", plan=PLAN):
        jobs.put(1200)
    jobs.put(900)
    jobs.put(None)
    own, others = results.get()
    child.join()
    assert "another process" in own
    assert others == "booked"
    assert attempt() == "booked"  # a result is no job


def test_spawned_children_and_a_monkey_patched_process(tmp_path, python):
    (script := tmp_path / "agent.py").write_text("""
import multiprocessing, reknit
from concurrent.futures import ProcessPoolExecutor

@reknit.tool
def book(price):
    print("booked", price, flush=True)

def attempt(price):
    try:
        book(price)
    except reknit.BudgetExceeded:
        print("refused", price, flush=True)

if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with reknit.run("trip", budget=reknit.Budget(steps=1)), ProcessPoolExecutor(1, spawn) as pool:
        pool.submit(attempt, 1).result()
        (child := spawn.Process(target=attempt, args=(2,))).start()
        child.join()
""")
    done = python(f"""
        import contextlib, subprocess, sys
        subprocess.run([sys.executable, {str(script)!r}], check=True)
        from gevent import monkey
        monkey.patch_all()
        sys.path.append({str(tmp_path)!r})
        import agent, gevent, reknit, threading
        with contextlib.suppress(reknit.BudgetExceeded), reknit.run("trip", budget=reknit.Budget(steps=1)):
            gevent.joinall([gevent.spawn(agent.attempt, price) for price in (3, 4)])
            (thread := threading.Thread(target=agent.attempt, args=(5,))).start()
            thread.join()
        gevent.spawn(agent.attempt, 6).get()
    """)
    assert done.stdout.splitlines() == ["refused 1", "refused 2", "booked 3", "refused 4", "refused 5", "booked 6"]
    assert "could not be hooked" not in done.stderr
