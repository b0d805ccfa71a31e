"""Lays the site out as the repository is, so that one link works there and on GitHub."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PUBLISHED = ("*.md", "docs/*.*", "examples/*.py", "CITATION.cff", "LICENSE")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    paths = [path.relative_to(root) for pattern in PUBLISHED for path in root.glob(pattern)]
    ours = [
        File(str(path), str(root), config.site_dir, config.use_directory_urls) for path in paths
    ]
    themes = [file for file in files if file.src_dir != config.docs_dir]
    return Files([*ours, *themes])
