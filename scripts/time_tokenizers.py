"""`tokenizer_tool FOLDER time`, for version 1 of Hugging Face's `tokenizers` on one thread."""

import ctypes
import sys
import time
from typing import Any

import tokenizers


def main() -> None:
    library: Any = tokenizers  # The tests pin an older version, with other types.
    library.set_max_threads(1)
    encode = library.Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json").compile().encode
    for line in sys.stdin:
        texts = [bytes.fromhex(text).decode() for text in line.split()]
        # Python's share is left out of the time: making UTF-8 before, and lists of ids after.
        for text in texts:
            ctypes.pythonapi.PyUnicode_AsUTF8(ctypes.py_object(text))
        start = time.process_time()
        for text in texts[:-1]:
            encode(text, add_special_tokens=False)
        last = encode(texts[-1], add_special_tokens=False)
        print(time.process_time() - start, sum(last.ids), flush=True)


if __name__ == "__main__":
    main()
