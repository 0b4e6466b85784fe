site_name: dubio
site_description: Decisions under uncertainty
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false  # which it would fetch from the web
  navigation_depth: 2
exclude_docs: |
  *.py
  __pycache__
hooks: [docs/example_outputs.py, docs/equations.py]
extra:
  run_examples: !ENV [RUN_EXAMPLES, true]
extra_css: [style.css]
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - attr_list
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/inherited_arguments.py]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_source: false
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-gaussian-process.md
      - tutorials/hierarchical-model.md
      - tutorials/messy-table.md
      - tutorials/lab-campaign.md
      - tutorials/tracking-and-forecasting.md
      - tutorials/controlling-a-plant.md
  - Coming from another library:
      - Pyro or NumPyro: coming-from-pyro.md
      - BoTorch or Ax: coming-from-botorch.md
  - Predicting:
      - models.md
      - auto.md
      - tables.md
      - calibration.md
      - explaining.md
  - Regression and classification:
      - linear-regression.md
      - gaussian-processes.md
      - large-gaussian-processes.md
      - likelihoods.md
      - networks.md
  - Pyro programs:
      - inference.md
      - workflow.md
      - guides.md
      - compiler.md
      - your-own-program.md
  - Time series:
      - forecasting.md
      - state-space.md
      - nonlinear-filters.md
      - hidden-markov.md
  - Choosing experiments:
      - optimization.md
      - suggest.md
      - active-learning.md
      - bandits.md
  - Planning:
      - planning.md
      - pomdps.md
  - Reinforcement learning:
      - reinforcement-learning.md
      - tabular-agents.md
      - model-free.md
      - model-based.md
      - control.md
  - Studies and extensions:
      - experiments.md
      - clusters.md
      - extending.md
  - Files and tools:
      - table-files.md
      - saved-files.md
      - gaussians.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/inference.md
      - benchmarks/gallery.md
      - benchmarks/workflow.md
      - benchmarks/linear-gaussian.md
      - benchmarks/nonlinear-filters.md
      - benchmarks/hidden-markov.md
      - benchmarks/gaussian-processes.md
      - benchmarks/predictions.md
      - benchmarks/tables.md
      - benchmarks/choosing-experiments.md
      - benchmarks/planning.md
      - benchmarks/pomdps.md
      - benchmarks/model-based.md
      - benchmarks/control.md
      - benchmarks/model-free.md
      - benchmarks/experiments.md
  - Reference:
      - methods.md
      - glossary.md
      - reference/dubio.md
      - reference/models.md
      - reference/kernels.md
      - reference/inference.md
      - reference/agents.md
      - reference/experiments.md
      - reference/estimators.md
      - reference/results.md
      - architecture.md
