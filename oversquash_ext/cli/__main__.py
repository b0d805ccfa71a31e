from oversquash_ext.cli import main

raise SystemExit(main())
