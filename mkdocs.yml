site_name: purescale
docs_dir: build/pages  # Links to the checkout's files, from `make docs`.
site_dir: build/site
use_directory_urls: false  # So the site opens from disk.
exclude_docs: __pycache__/
not_in_nav: /benchmarks/
theme: readthedocs
strict: true
validation: {anchors: warn, omitted_files: warn, unrecognized_links: warn}
nav:
  - README.md
  - Start: [docs/tutorial.md, docs/migrating.md, docs/cli.md, docs/choosing-a-layout.md]
  - Train: [docs/models.md, docs/huggingface.md, docs/fine-tuning.md, docs/gradients.md, docs/optimizers.md,
            docs/compilation.md, docs/testing.md]
  - Split: [docs/sharding.md, docs/tensor-and-context.md, docs/experts.md, docs/pipelines.md, docs/schedules.md,
            docs/asynchronous.md]
  - Run: [docs/backends.md, docs/checkpoints.md, docs/scale.md]
  - Look up: [docs/api.md, docs/checkpoint-format.md, docs/benchmarks.md, CHANGELOG.md, docs/architecture.md,
              docs/contributing.md]
