BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0003');
CREATE TABLE containers (
	sequence INTEGER NOT NULL, 
	uuid TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	submission TEXT NOT NULL, 
	name TEXT NOT NULL, 
	state TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	finished_at DOUBLE, 
	progress TEXT NOT NULL, 
	spec TEXT NOT NULL, 
	PRIMARY KEY (sequence)
);
INSERT INTO "containers" VALUES(1,'local-dz642-izutjltxtprjdjj','lab','local-subms-ox9v6qcg7at9kv2','maker','Complete',1.79858292985167908667e+09,1.79858293042767763136e+09,'{"attempts":[{"id":"65deeff6c4742103af169430","cloud":"default","instance":"lo-502e8aca1528","instance_type":"small","price":0.01,"locked_at":1798582930.3653898,"started_at":1798582930.4045086,"finished_at":1798582930.4276776,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.023168962999989162,"stdout_bytes":0,"stderr_bytes":0,"collected":[{"path":"tree","url":"/tmp/tmppo_h1_6d/data/tree","files":1,"size_bytes":0,"listing":[],"version":"2bc66081a900f78695a4bb6db1f274b4","is_directory":true,"instead_of":null}],"peak_ram_bytes":14987264,"cpu_s":0.004605,"image_digest":null,"steps":[],"inactive":false},"reason":"it had waited for this instance to boot","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":"","original":null,"not_reused":"no earlier success is like it"}','{"steps":[{"command":["sh","-c","mkdir tree; touch tree/a; exit $CODE"],"env":{"CODE":"0"},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"maker","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[{"path":"tree","url":"/tmp/tmppo_h1_6d/data/tree","optional":false,"path_prefix":null,"directory":false,"on_failure":"aside"}],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":true,"rows":[]}');
INSERT INTO "containers" VALUES(2,'local-dz642-ko7mv1qy78tufdh','lab','local-subms-hw4fvajza7e50h3','maker','Complete',1.79858293065807914737e+09,1.79858293072612786291e+09,'{"attempts":[],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":"","original":{"uuid":"local-dz642-izutjltxtprjdjj","attempt":"65deeff6c4742103af169430","locked_at":1798582930.3653898,"finished_at":1798582930.4276776,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.023168962999989162,"stdout_bytes":0,"stderr_bytes":0,"collected":[{"path":"tree","url":"/tmp/tmppo_h1_6d/data/tree","files":1,"size_bytes":0,"listing":[],"version":"2bc66081a900f78695a4bb6db1f274b4","is_directory":true,"instead_of":null}],"peak_ram_bytes":14987264,"cpu_s":0.004605,"image_digest":null,"steps":[],"inactive":false},"input_versions":[],"on_trust":[]},"not_reused":""}','{"steps":[{"command":["sh","-c","mkdir tree; touch tree/a; exit $CODE"],"env":{"CODE":"0"},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"maker","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[{"path":"tree","url":"/tmp/tmppo_h1_6d/data/tree","optional":false,"path_prefix":null,"directory":false,"on_failure":"aside"}],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":true,"rows":[]}');
INSERT INTO "containers" VALUES(3,'local-dz642-083bg5afk276i3i','lab','local-subms-hw4fvajza7e50h3','taker','Complete',1.79858293065807914737e+09,1.79858293091999936106e+09,'{"attempts":[{"id":"0fc5e8c62ad74749451871d4","cloud":"default","instance":"lo-502e8aca1528","instance_type":"small","price":0.01,"locked_at":1798582930.7488763,"started_at":1798582930.915227,"finished_at":1798582930.9199994,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.004772456999944552,"stdout_bytes":3,"stderr_bytes":0,"collected":[],"peak_ram_bytes":14987264,"cpu_s":0.001271,"image_digest":null,"steps":[],"inactive":false},"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":["61ea2d229461aaa35a81d5e063fd327f"]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["ls"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"taker","priority":1,"preemptible":false,"timeout_s":null,"after":["local-dz642-ko7mv1qy78tufdh"],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[{"path":"in","url":null,"content":null,"optional":false,"source":"maker","parents":["local-dz642-ko7mv1qy78tufdh"],"output":null}],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(4,'local-dz642-ccvfh0abaxrkpt4','lab','local-subms-ibv9qcwlrxihtc3','failed','Complete',1.79858293100565910338e+09,1.79858293108943796158e+09,'{"attempts":[{"id":"c27061e740e99129b799047d","cloud":"default","instance":"lo-502e8aca1528","instance_type":"small","price":0.01,"locked_at":1798582931.038716,"started_at":1798582931.0622087,"finished_at":1798582931.089438,"result":{"outcome":"exited","exit_code":1,"message":"","node_fault":false,"runtime_s":0.027229418999922927,"stdout_bytes":0,"stderr_bytes":0,"collected":[{"path":"tree","url":"/tmp/tmppo_h1_6d/data/.crunch-failed/local-dz642-ccvfh0abaxrkpt4/tree","files":1,"size_bytes":0,"listing":[],"version":"9713bf69c78896ccb854435267e3c3ed","is_directory":true,"instead_of":"/tmp/tmppo_h1_6d/data/tree"}],"peak_ram_bytes":14987264,"cpu_s":0.004648,"image_digest":null,"steps":[],"inactive":false},"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":1,"message":"","planned_on":"","original":null,"not_reused":"it differs from local-dz642-ko7mv1qy78tufdh in the variable CODE"}','{"steps":[{"command":["sh","-c","mkdir tree; touch tree/a; exit $CODE"],"env":{"CODE":"1"},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"failed","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[{"path":"tree","url":"/tmp/tmppo_h1_6d/data/tree","optional":false,"path_prefix":null,"directory":false,"on_failure":"aside"}],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":true,"rows":[]}');
INSERT INTO "containers" VALUES(5,'local-dz642-brdfrsnj9ha8cfn','lab','local-subms-bw78v1aqntlxmcl','labs','Complete',1.79858293148938131337e+09,1.7985829317318620682e+09,'{"attempts":[{"id":"064873de25444b90daa91101","cloud":"default","instance":"lo-502e8aca1528","instance_type":"small","price":0.01,"locked_at":1798582931.5005753,"started_at":1798582931.5210936,"finished_at":1798582931.731862,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.21076854000011735,"stdout_bytes":0,"stderr_bytes":0,"collected":[],"peak_ram_bytes":14987264,"cpu_s":0.001173,"image_digest":null,"steps":[],"inactive":false},"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["sleep","0.2"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"labs","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(6,'local-dz642-ttccsnw1gx01qmp','admin','local-subms-0vbjow5n36u5lct','finished','Complete',1.7985829320076339245e+09,1.79858293259490060805e+09,'{"attempts":[{"id":"de0d58083ae60529c69281fa","cloud":"default","instance":"lo-56d3899e25cc","instance_type":"small","price":0.01,"locked_at":1798582932.5409825,"started_at":1798582932.5777617,"finished_at":1798582932.5949006,"result":{"outcome":"exited","exit_code":0,"message":"","node_fault":false,"runtime_s":0.017138892999810196,"stdout_bytes":7,"stderr_bytes":0,"collected":[],"peak_ram_bytes":14827520,"cpu_s":0.001287,"image_digest":null,"steps":[],"inactive":false},"reason":"it had waited for this instance to boot","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":"exited","exit_code":0,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["echo","stored"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"finished","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(7,'local-dz642-bs5uo2cqyhu6zpo','admin','local-subms-zoxjaymsxhokbla','alive','Running',1.79858293266684389107e+09,NULL,'{"attempts":[{"id":"f97f2cbee6fa6cb422c00f73","cloud":"default","instance":"lo-56d3899e25cc","instance_type":"small","price":0.005,"locked_at":1798582932.6724203,"started_at":1798582932.7191865,"finished_at":null,"result":null,"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.0625,"cores":[[0,50]],"resizing":null,"earlier":[[1798582932.6724203,1798582932.9724045,0.125,0.01]],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["sh","-c","echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[50,1073741824,0,0],"name":"alive","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":1,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":true,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(8,'local-dz642-8ofmj7c1so4bbbw','admin','local-subms-zoxjaymsxhokbla','uncollected','Running',1.79858293266684389107e+09,NULL,'{"attempts":[{"id":"27ae7f5ac642292d174e41e5","cloud":"default","instance":"lo-56d3899e25cc","instance_type":"small","price":0.01,"locked_at":1798582932.6726701,"started_at":1798582932.7192478,"finished_at":null,"result":null,"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["sh","-c","echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"uncollected","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":1,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(9,'local-dz642-fjj8o42q0o380wf','admin','local-subms-zoxjaymsxhokbla','rebooted','Running',1.79858293266684389107e+09,NULL,'{"attempts":[{"id":"74faba049f7ab691d6b08821","cloud":"default","instance":"lo-56d3899e25cc","instance_type":"small","price":0.01,"locked_at":1798582932.6727793,"started_at":1798582932.7192817,"finished_at":null,"result":null,"reason":"it had room, and no other could be bought: MaxInstances (1) is reached","ram_bytes":1073741824,"share":0.125,"cores":[],"resizing":null,"earlier":[],"input_versions":[]}],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["sh","-c","echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 3"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"rebooted","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":1,"labels":{},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(10,'local-dz642-xmjtdhnrnxzcdnf','admin','local-subms-zoxjaymsxhokbla','waiting','Queued',1.79858293266684389107e+09,NULL,'{"attempts":[],"rerun_of":null,"cancel_reason":null,"outcome":null,"exit_code":null,"message":"","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["true"],"env":{},"image":null,"workdir":null,"stdin":null,"stdout":null,"stderr":null,"ignore_error":false}],"resources":[100,1073741824,0,0],"name":"waiting","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{},"after_any":["local-dz642-bs5uo2cqyhu6zpo"],"row":"","retries":0,"ram_max_bytes":null,"inputs":[],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":[],"tes":null,"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
INSERT INTO "containers" VALUES(11,'local-dz642-683980u8duoxias','admin','local-subms-4y4q7sgjs1otwcu','task','Cancelled',1.7985829400040864944e+09,1.79858294002429604536e+09,'{"attempts":[],"rerun_of":null,"cancel_reason":null,"outcome":"cancelled","exit_code":null,"message":"cancelled by request","planned_on":"","original":null,"not_reused":""}','{"steps":[{"command":["cat"],"env":{},"image":"registry.invalid/none","workdir":"","stdin":"/shared/in","stdout":null,"stderr":null,"ignore_error":false},{"command":["false"],"env":{},"image":"registry.invalid/none","workdir":"","stdin":null,"stdout":null,"stderr":null,"ignore_error":true}],"resources":[100,1073741824,0,0],"name":"task","priority":1,"preemptible":false,"timeout_s":null,"after":[],"max_attempts":null,"labels":{"sample":"s1"},"after_any":[],"row":"","retries":0,"ram_max_bytes":null,"inputs":[{"path":"/shared/in","url":null,"content":"text","optional":false,"source":null,"parents":[],"output":null}],"outputs":[],"secrets":[],"stdin":false,"hooks":null,"inactivity_s":null,"network":"default","ports":[],"ulimits":{},"volumes":["/shared"],"tes":{"document":{"name":"task","executors":[{"image":"registry.invalid/none","command":["cat"],"stdin":"/shared/in"},{"image":"registry.invalid/none","command":["false"],"ignore_error":true}],"inputs":[{"path":"/shared/in"}],"volumes":["/shared"],"tags":{"sample":"s1"}},"warnings":[]},"supervisor":false,"gpu":null,"cpu_bind":false,"requires":[],"environment":null,"reuse":false,"rows":[]}');
CREATE TABLE finished_counts (
	state TEXT NOT NULL, 
	containers BIGINT NOT NULL, 
	PRIMARY KEY (state)
);
INSERT INTO "finished_counts" VALUES('Complete',6);
INSERT INTO "finished_counts" VALUES('Cancelled',1);
CREATE TABLE idempotency_keys (
	owner TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	fingerprint TEXT NOT NULL, 
	submission TEXT NOT NULL, 
	PRIMARY KEY (owner, "key")
);
INSERT INTO "idempotency_keys" VALUES('lab','2c343a799ded851d76eb6aebb9888a25','706d79dd093b47aef1fcff7bd6ebb33e668962c83e77d9acc1fe34500c5cf6f4','local-subms-ox9v6qcg7at9kv2');
INSERT INTO "idempotency_keys" VALUES('lab','b67d5d38d1c04c2c08829f035ac69843','c16540fd69b502905d2b840a823d9175e979137cda5633cdedfaa3c6700837f0','local-subms-hw4fvajza7e50h3');
INSERT INTO "idempotency_keys" VALUES('lab','d08bcaa92e495c543812a08574a04e32','b4e0e96e3c281f268d8848675b3bc679502f3b9e624ad9012509e8ee61c2e584','local-subms-ibv9qcwlrxihtc3');
INSERT INTO "idempotency_keys" VALUES('lab','f628cb35e22031277638ed95adeff693','3b171d54e33b639e2894f6998d25fe78f53e9c6be34903337425fb8966211d99','local-subms-bw78v1aqntlxmcl');
INSERT INTO "idempotency_keys" VALUES('admin','first','4acb24d566bc4dd439f2292fe260adc8a935a76c815e566688a61f4b39407ca5','local-subms-0vbjow5n36u5lct');
INSERT INTO "idempotency_keys" VALUES('admin','550d1910b6eb89f39425624861176789','768de996efe03818a6c93e0b52a8d647801553be79f9023a6a0cb308503bc0eb','local-subms-zoxjaymsxhokbla');
CREATE TABLE image_digests (
	tag TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	PRIMARY KEY (tag, digest)
);
CREATE TABLE instances (
	token TEXT NOT NULL, 
	gone_at DOUBLE, 
	record TEXT NOT NULL, 
	PRIMARY KEY (token)
);
INSERT INTO "instances" VALUES('d945e262ff94da441a39fb31bd93f25eb1991fa7636e194ce2f6a2a516886d7d',1.79858293197227668766e+09,'{"token":"d945e262ff94da441a39fb31bd93f25eb1991fa7636e194ce2f6a2a516886d7d","cloud":"default","instance_type":"small","price":0.08,"created_at":1798582929.9292707,"instance_id":"lo-502e8aca1528","intent":"run","host_key":"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIC3RZvGdP1infzUMZPPh20MYe5qBb85ijV01E6YKta0K","shutdown_reason":"killed by the admin: killed by request","gone_at":1798582931.9722767,"driver":"loopback","image_id":"","owned":false,"reason":"for container local-dz642-izutjltxtprjdjj: of the types that fit, it costs least to run 1 for an unknown time","location":{},"ready_at":1798582930.3645768,"price_stated":false,"earlier_prices":[],"warm_changes":[],"pins":{},"user":null,"bought_as":{"name":"small","provider_type":"small","vcpus":8,"ram_bytes":34359738368,"price":0.08,"included_scratch_bytes":0,"added_scratch_bytes":0,"preemptible":false,"gpu":{"stack":"","driver_version":"","hardware_target":"","device_count":0,"vram_bytes":0,"model":""},"cloud":"default","image_id":"","arch":"amd64","root_disk_bytes":0,"usable_ram_bytes":null,"owned":false,"labels":[]},"last_moves":[[1798582929.929343,"booting","for container local-dz642-izutjltxtprjdjj: of the types that fit, it costs least to run 1 for an unknown time"],[1798582930.36484,"idle","it answered its first probe"],[1798582930.3655376,"running","container local-dz642-izutjltxtprjdjj is on it"],[1798582930.6700656,"idle","its last container is stored"],[1798582930.7490542,"running","container local-dz642-083bg5afk276i3i is on it"],[1798582930.9994352,"idle","its last container is stored"],[1798582931.0389173,"running","container local-dz642-ccvfh0abaxrkpt4 is on it"],[1798582931.473416,"idle","its last container is stored"],[1798582931.5007737,"running","container local-dz642-brdfrsnj9ha8cfn is on it"],[1798582931.7650764,"idle","its last container is stored"],[1798582931.8010554,"shutdown","killed by the admin: killed by request"]]}');
INSERT INTO "instances" VALUES('ecacfb05316ff5a23ecfdb0270fbe46a4872dbc3865e71909c9731c8b42f10e3',NULL,'{"token":"ecacfb05316ff5a23ecfdb0270fbe46a4872dbc3865e71909c9731c8b42f10e3","cloud":"default","instance_type":"small","price":0.08,"created_at":1798582932.0127704,"instance_id":"lo-56d3899e25cc","intent":"hold","host_key":"@HOST_KEY@","shutdown_reason":null,"gone_at":null,"driver":"loopback","image_id":"","owned":false,"reason":"for container local-dz642-ttccsnw1gx01qmp: of the types that fit, it costs least to run 1 for an unknown time","location":{},"ready_at":1798582932.540289,"price_stated":false,"earlier_prices":[],"warm_changes":[],"pins":{},"user":null,"bought_as":{"name":"small","provider_type":"small","vcpus":8,"ram_bytes":34359738368,"price":0.08,"included_scratch_bytes":0,"added_scratch_bytes":0,"preemptible":false,"gpu":{"stack":"","driver_version":"","hardware_target":"","device_count":0,"vram_bytes":0,"model":""},"cloud":"default","image_id":"","arch":"amd64","root_disk_bytes":0,"usable_ram_bytes":null,"owned":false,"labels":[]},"last_moves":[]}');
CREATE TABLE manifest_holders (
	sequence BIGINT NOT NULL, 
	digest TEXT NOT NULL, 
	PRIMARY KEY (sequence, digest)
);
INSERT INTO "manifest_holders" VALUES(1,'2bc66081a900f78695a4bb6db1f274b4');
INSERT INTO "manifest_holders" VALUES(2,'2bc66081a900f78695a4bb6db1f274b4');
INSERT INTO "manifest_holders" VALUES(4,'9713bf69c78896ccb854435267e3c3ed');
CREATE TABLE manifests (
	digest TEXT NOT NULL, 
	part INTEGER NOT NULL, 
	files TEXT NOT NULL, 
	PRIMARY KEY (digest, part)
);
INSERT INTO "manifests" VALUES('2bc66081a900f78695a4bb6db1f274b4',0,'{"": "directory", "a": "20e3ee-0-18f5d9a55a8feedb-18f5d9a5632532e1"}');
INSERT INTO "manifests" VALUES('9713bf69c78896ccb854435267e3c3ed',0,'{"": "directory", "a": "20e406-0-18f5d9a58223c4f3-18f5d9a594f98bff"}');
CREATE TABLE notices (
	submission TEXT NOT NULL, 
	target TEXT NOT NULL, 
	PRIMARY KEY (submission, target)
);
INSERT INTO "notices" VALUES('local-subms-zoxjaymsxhokbla','hook');
CREATE TABLE settings (
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "settings" VALUES('instance_set_id','8d009858eb584b4c30275c9e33519318');
INSERT INTO "settings" VALUES('leader','1798582929667 0');
INSERT INTO "settings" VALUES('ssh_public_key','@AUTHORIZED_KEY@');
INSERT INTO "settings" VALUES('spending','{"until":1798582939.9288301,"by_user":{"lab":1430,"admin":50954},"unsettled":[[7,9223372036854775807]]}');
INSERT INTO "settings" VALUES('maintenance','{"mode":"paused","reason":"to be kept","since":1798582939.9521801}');
CREATE TABLE submissions (
	sequence INTEGER NOT NULL, 
	id TEXT NOT NULL, 
	owner TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	name TEXT NOT NULL, 
	size INTEGER NOT NULL, 
	max_running INTEGER, 
	max_failures INTEGER, 
	rerun_of TEXT, 
	failed INTEGER NOT NULL, 
	cancelled INTEGER NOT NULL, 
	notify TEXT, 
	PRIMARY KEY (sequence)
);
INSERT INTO "submissions" VALUES(1,'local-subms-ox9v6qcg7at9kv2','lab',1.79858292985167908667e+09,'maker',1,NULL,NULL,NULL,0,0,NULL);
INSERT INTO "submissions" VALUES(2,'local-subms-hw4fvajza7e50h3','lab',1.79858293065807914737e+09,'maker, taker',2,NULL,NULL,NULL,0,0,NULL);
INSERT INTO "submissions" VALUES(4,'local-subms-ibv9qcwlrxihtc3','lab',1.79858293100565910338e+09,'failed',1,NULL,NULL,NULL,1,0,NULL);
INSERT INTO "submissions" VALUES(5,'local-subms-bw78v1aqntlxmcl','lab',1.79858293148938131337e+09,'labs',1,NULL,NULL,NULL,0,0,NULL);
INSERT INTO "submissions" VALUES(6,'local-subms-0vbjow5n36u5lct','admin',1.7985829320076339245e+09,'finished',1,NULL,NULL,NULL,0,0,NULL);
INSERT INTO "submissions" VALUES(7,'local-subms-zoxjaymsxhokbla','admin',1.79858293266684389107e+09,'alive, uncollected, rebooted, ...',4,NULL,NULL,NULL,0,0,'hook');
INSERT INTO "submissions" VALUES(11,'local-subms-4y4q7sgjs1otwcu','admin',1.7985829400040864944e+09,'task',1,NULL,NULL,NULL,0,1,NULL);
CREATE TABLE successes (
	term TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	PRIMARY KEY (term)
)
 WITHOUT ROWID

;
INSERT INTO "successes" VALUES('0a787ee487c5106c0d1b3f3fc80b7dd4',2);
INSERT INTO "successes" VALUES('723e1997cd42d97d5c1fc86f79c88d1e',5);
INSERT INTO "successes" VALUES('7981009f434a3329bcf9ed8ec1b55125',2);
INSERT INTO "successes" VALUES('85ce9acb2c02fcfbfa3e2e19ef55c1e4',2);
INSERT INTO "successes" VALUES('89c98985e54e7dd32fa16c97dfd28bb7',2);
INSERT INTO "successes" VALUES('b527341d888db8e005a6d946ebbc1b11',6);
INSERT INTO "successes" VALUES('d33456a5c3167b6173e195f7c584c4fd',3);
CREATE TABLE task_terms (
	block BIGINT NOT NULL, 
	term TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	PRIMARY KEY (block, term, sequence)
)
 WITHOUT ROWID

;
INSERT INTO "task_terms" VALUES(0,'name task',11);
INSERT INTO "task_terms" VALUES(0,'state CANCELED',11);
INSERT INTO "task_terms" VALUES(0,'tag 4bf39782df2b2f0cf81c60d0',11);
INSERT INTO "task_terms" VALUES(0,'tag 68ea5899cbc3539a2d474f89',11);
CREATE INDEX containers_by_name ON containers (name, state, sequence);
CREATE INDEX containers_by_submission ON containers (submission, state, sequence);
CREATE INDEX containers_by_owner ON containers (owner, state, sequence) WHERE owner <> 'admin';
CREATE UNIQUE INDEX containers_by_uuid ON containers (uuid);
CREATE INDEX containers_by_owner_and_name ON containers (owner, name, state, sequence) WHERE owner <> 'admin';
CREATE INDEX containers_by_state ON containers (state, sequence);
CREATE UNIQUE INDEX submissions_by_id ON submissions (id);
CREATE INDEX submissions_by_owner ON submissions (owner, sequence) WHERE owner <> 'admin';
CREATE INDEX manifest_holders_by_digest ON manifest_holders (digest);
CREATE INDEX idempotency_keys_by_submission ON idempotency_keys (submission);
CREATE INDEX instances_by_gone_at ON instances (gone_at);
COMMIT;
