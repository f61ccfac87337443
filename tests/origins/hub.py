"""The Hugging Face Hub on loopback: its API, `/resolve/`, and a second host for large files.

`tests/frameworks/test_hub_library.py` has `huggingface_hub` itself read it.
"""

import base64
import contextlib
import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.origins.fakes import Server, ranged

LFS_BYTES = 1000
_API = re.compile(
    r"/api/(\w+)/([^/]+/[^/]+)(?:/(revision|tree|paths-info|commits|preupload|commit)/([^/]+)(?:/(.*))?)?"
)
_RESOLVE = re.compile(r"(?:/(datasets|spaces))?/([^/]+/[^/]+)/resolve/([^/]+)/(.*)")
_RESOLVE_CACHE = re.compile(r"/api/resolve-cache/(\w+)/([^/]+/[^/]+)/([^/]+)/(.*)")


def blob_id(data):
    if len(data) >= LFS_BYTES:
        pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"
        data = pointer.format(hashlib.sha256(data).hexdigest(), len(data)).encode()
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def _entry(path, data):
    entry = {"type": "file", "path": path, "size": len(data), "oid": blob_id(data)}
    lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | ({"lfs": lfs} if len(data) >= LFS_BYTES else {})


def _json(value, headers=None):
    return 200, {"Content-Type": "application/json"} | (headers or {}), json.dumps(value).encode()


def _error(status, code):
    return status, {"X-Error-Code": code}, json.dumps({"error": code}).encode()


def _served(request, data, headers):
    wanted = request.headers["Range"]
    return ranged(wanted + str(len(data)) if wanted and wanted.endswith("-") else wanted, data, headers)


class Hub(contextlib.ExitStack):
    """Repositories are named like `datasets/owner/name` or `models/owner/name`."""

    def __init__(self):
        super().__init__()
        self.commits, self.refs, self.parents, self.large = {}, {}, {}, {}
        self.tokens, self.gated, self.renamed = {}, set(), {}
        self.page_entries, self.signature, self.before = 3, "first", lambda request: None
        self.server, self.cdn = self.enter_context(Server(self._answer)), self.enter_context(Server(self._download))
        self.url = self.server.url

    def commit(self, repository, files, branch="main"):
        """Add files, or delete those that are None, and return the commit."""
        parent = self.refs.get((repository, branch))
        sha = hashlib.sha1(b"%d" % len(self.parents)).hexdigest()
        tree = self.commits.get((repository, parent), {}) | files
        self.commits[repository, sha] = {path: data for path, data in tree.items() if data is not None}
        self.parents[sha], self.refs[repository, branch] = parent, sha
        return sha

    def squash(self):
        """Forget every commit that no branch is at."""
        heads = set(self.refs.values())
        self.commits = {key: files for key, files in self.commits.items() if key[1] in heads}
        self.parents |= dict.fromkeys(heads)

    def resolved(self):
        """The revision and the path of each `/resolve/` call."""
        return [match.groups()[2:] for seen in self.server.log if (match := _RESOLVE.fullmatch(seen.path))]

    def _download(self, request):
        if request.query.get("signature") != self.signature:
            return 403, {}, b"expired"
        return _served(request, self.large[request.path[1:]], {"ETag": '"of the cdn"'})

    def _answer(self, request):
        if early := self.before(request):
            return early
        target = urlsplit(request.target).path
        if cached := _RESOLVE_CACHE.fullmatch(target):
            (kind, name, revision, path), call = cached.groups(), "resolve-cache"
        elif api := _API.fullmatch(target):
            kind, name, call, revision, path = api.groups("")
        elif resolve := _RESOLVE.fullmatch(target):
            (kind, name, revision, path), call = resolve.groups("models"), "resolve"
        else:
            return 404, {}, b""
        repository, revision, path = f"{kind}/{name}", unquote(revision) or "main", unquote(path)
        if repository in self.renamed:
            return 307, {"Location": request.target.replace(name, self.renamed[repository], 1)}, b""
        is_allowed = (
            repository not in self.tokens or request.headers["Authorization"] == f"Bearer {self.tokens[repository]}"
        )
        if repository in self.gated:
            if not is_allowed and call.startswith("resolve"):
                return _error(401, "GatedRepo")
        elif not is_allowed or (repository, "main") not in self.refs:
            return _error(404 if request.headers["Authorization"] else 401, "RepoNotFound")
        sha = self.refs.get((repository, revision), revision)
        if (files := self.commits.get((repository, sha))) is None:
            return _error(404, "RevisionNotFound")
        if call.startswith("resolve"):
            return self._file(request, call, repository, sha, path)
        if call == "tree":
            return self._tree(request, files, path)
        if call == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            return _json([entry for entry in self._entries(files) if entry["path"] in paths])
        if call == "preupload":
            uploads = json.loads(request.body)["files"]
            return _json({"files": [one | {"uploadMode": "regular", "shouldIgnore": False} for one in uploads]})
        if call == "commit":
            added = [line["value"] for line in map(json.loads, request.body.splitlines()) if line["key"] == "file"]
            sha = self.commit(repository, {one["path"]: base64.b64decode(one["content"]) for one in added}, revision)
            return _json({"commitOid": sha, "commitUrl": f"{self.url}/{repository}/commit/{sha}"})
        if call == "commits":
            history = [sha]
            while parent := self.parents[history[-1]]:
                history.append(parent)
            about = {"authors": [], "date": "2025-01-01T00:00:00.000Z", "title": "", "message": ""}
            return _json([about | {"id": one} for one in history])
        return _json({"id": name, "sha": sha, "siblings": [{"rfilename": path} for path in files]})

    def _file(self, request, call, repository, sha, path):
        if (data := self.commits[repository, sha].get(path)) is None:
            return _error(404, "EntryNotFound")
        headers = {"X-Repo-Commit": sha}
        if call == "resolve-cache":
            return _served(request, data, headers | {"ETag": f'"{blob_id(data)}"'})
        if len(data) < LFS_BYTES:
            return 307, headers | {"Location": f"/api/resolve-cache/{repository}/{sha}/{quote(path)}"}, b""
        self.large[digest := hashlib.sha256(data).hexdigest()] = data
        headers |= {"X-Linked-ETag": f'"{digest}"', "X-Linked-Size": len(data)}
        elsewhere = self.cdn.url.replace("127.0.0.1", "localhost")
        return 302, headers | {"Location": f"{elsewhere}/{digest}?signature={self.signature}"}, b""

    def _entries(self, files):
        folders = {path[:at] for path in files for at, character in enumerate(path) if character == "/"}
        entries = [{"type": "directory", "path": path, "size": 0, "oid": "0" * 40} for path in sorted(folders)]
        return entries + [_entry(*file) for file in files.items()]

    def _tree(self, request, files, folder):
        start, is_recursive = folder and folder + "/", request.query.get("recursive", "").lower() == "true"
        entries = [
            entry
            for entry in self._entries(files)
            if entry["path"].startswith(start) and (is_recursive or "/" not in entry["path"][len(start) :])
        ]
        if folder and not entries:
            return _error(404, "EntryNotFound")
        end = (first := int(request.query.get("cursor", 0))) + self.page_entries
        link = f'<{self.url}{urlsplit(request.target).path}?recursive={is_recursive}&cursor={end}>; rel="next"'
        return _json(entries[first:end], {"Link": link} if end < len(entries) else {})
