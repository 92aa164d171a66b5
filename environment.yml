# From the checkout: conda env create -f environment.yml && conda activate promptlab
name: promptlab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      # The same pins as `make` installs.
      - --constraint requirements.lock
      - --editable .[local,lab,dask,parquet]
