"""The one tolerant file reader, atomic writes, and the error type for a user's mistakes."""

from retrieval.files.atomic import atomic_directory, atomic_file, require_writable_folder
from retrieval.files.errors import UserError, exit_on_user_error
from retrieval.files.json_files import encode_json, read_versioned_json, write_json, write_jsonl
from retrieval.files.records import Record, read_records

__all__ = [
    "Record",
    "UserError",
    "atomic_directory",
    "atomic_file",
    "encode_json",
    "exit_on_user_error",
    "read_records",
    "read_versioned_json",
    "require_writable_folder",
    "write_json",
    "write_jsonl",
]
