"""A py-tes user's program. It runs in that library's environment, and prints what it saw."""

import json
import os
import sys
import time

import requests
import tes

url, image, folder = sys.argv[1:]
client = tes.HTTPClient(url, token=os.environ["TOKEN"])


def submit(*commands, **fields):
    executors = [tes.Executor(image=image, command=["sh", "-c", line]) for line in commands]
    return client.create_task(tes.Task(executors=executors, **fields))


def ended(task_id):
    while client.wait(task_id, timeout=60).state == "CANCELING":
        time.sleep(0.1)
    for view in "MINIMAL", "BASIC", "FULL":
        task = client.get_task(task_id, view)
    return json.loads(task.as_json())


def refusal(action):
    try:
        action()
    except requests.HTTPError as error:
        return [error.response.status_code, error.response.text]


def listed(view):
    by_password = tes.HTTPClient(url, user="ada", password=client.token)
    page = by_password.list_tasks(view, page_size=2)
    ids = [task.id for task in page.tasks]
    while page.next_page_token:
        page = by_password.list_tasks(view, page_size=2, page_token=page.next_page_token)
        ids += [task.id for task in page.tasks]
    return ids


tasks = {
    "good": submit(
        "cat /in/file /in/inline >/scratch/both; echo first",
        "tr a-z A-Z </scratch/both >/out/upper; echo second >&2",
        name="shout",
        tags={"project": "demo"},
        volumes=["/scratch"],
        resources=tes.Resources(cpu_cores=1, ram_gb=0.5, disk_gb=1, preemptible=False),
        inputs=[
            tes.Input(url=f"file://{folder}/file", path="/in/file"),
            tes.Input(content="and inline", path="/in/inline"),
        ],
        outputs=[tes.Output(url=f"file://{folder}/upper", path="/out/upper")],
    ),
    "failing": submit("exit 3", "echo never"),
    "lacking": submit("true", inputs=[tes.Input(url=f"{folder}/absent", path="/in/absent")]),
    "cancelled": submit("sleep 600"),
}
while client.get_task(tasks["cancelled"], "MINIMAL").state in ("QUEUED", "INITIALIZING"):
    time.sleep(0.1)
client.cancel_task(tasks["cancelled"])
client.list_tasks("FULL")  # While it is being stopped, which 0.4.2 has no state for.

seen = {
    "tasks": {name: ended(task_id) for name, task_id in tasks.items()},
    "listed": [listed(view) for view in ("MINIMAL", "BASIC", "FULL")],
    "storage": client.get_service_info().storage,
    "bad task": refusal(lambda: submit("true", inputs=[tes.Input(url="/etc/passwd", path="/x")])),
    "bad token": refusal(tes.HTTPClient(url, token="wrong").list_tasks),
}
print(json.dumps(seen))
