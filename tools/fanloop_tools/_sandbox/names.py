"""The hidden names that ordinary work needs, or that are known to run nothing."""

import re
from collections.abc import Callable
from fnmatch import translate


def _one_of(patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, patterns.split()))).match


# Packages and caches. Commands may use all that is in them, so they are not searched.
is_work_folder = _one_of("""
    node_modules site-packages .pytest_cache .mypy_cache .ruff_cache .import_linter_cache
    .grimp_cache .hypothesis .benchmarks .tox .nox .eggs .doctrees .next .nuxt .svelte-kit .astro
    .angular .docusaurus .vite .turbo .parcel-cache .sass-cache .nyc_output .phpunit.cache .gradle
    .dart_tool .build .stack-work .zig-cache .fingerprint .deps .libs .output
    .ipynb_checkpoints
""")

# Files that hold neither secrets nor commands. Commands may read, change and make them.
is_plain_file = _one_of("""
    .*ignore .gitattributes .gitkeep .keep .editorconfig .nojekyll .DS_Store .coverage .coverage.*
    .eslintcache .stylelintcache .phpunit.result.cache .testmondata* .*.tsbuildinfo .buildinfo*
    .lock .cargo-lock .cargo-*-lock .cargo-ok .cargo-checksum.json .cargo_vcs_info.json
    .rustc_info.json .rustdoc_fingerprint.json .ninja_deps .ninja_log .dirstamp .*.o.cmd .*.d
""")

# What the project's interpreter, tests and linters read, even where git does not track it.
is_readable = _one_of("""
    .venv .pixi .yarn .pnp.* .python-version .node-version .nvmrc .ruby-version .tool-versions
    .coveragerc .flake8 .pylintrc .ruff.toml .mypy.ini .pytest.ini .babelrc* .browserslistrc
    .eslintrc* .mocharc* .prettierrc* .swcrc .rspec .rubocop.yml .clang-format .clang-tidy
""")

# Files that you, an editor or a database may well make while a command runs. Renaming one could
# lose data, and none is run, so a new one stays where it is. It is masked like any other.
is_data_file = _one_of("""
    .env .env.* *.db *.db[-.]* *.sqlite* *-wal *-shm *-journal *.jsonl *.log *.lock *.pid *.tmp
    *.sw? *-swp *~ .#* .~lock.* .nfs* .fuse_hidden* .goutputstream-*
""")

# Files that their programs make and remove within moments.
is_fleeting = _one_of("*-journal *.tmp *.lock *.swx .goutputstream-*")

SET_ASIDE = ".set-aside"
is_ours = _one_of(f".fanloop-output-* .fanloop-sandbox-* {SET_ASIDE} *{SET_ASIDE}-????????")
