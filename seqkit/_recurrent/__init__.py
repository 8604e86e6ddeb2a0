"""The one recurrent engine: a block is traced to a step graph (`trace`), planned (`plan`) and run (`run`)."""
